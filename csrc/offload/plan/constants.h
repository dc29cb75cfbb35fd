// Every tuned number of the planner, with its reason. `benchmarks/sweep.py` and `whole_runs.py`
// show what a change does.
#pragma once

#include "facts.h"

namespace tse::plan {

// An accelerator copies while it computes. Its allocator loses a little to partly used pages, and
// more to the holes that evictions leave.
constexpr Traits kAccelerator{
    /*copy_cost_share=*/0, /*usable_share=*/0.98, /*holes=*/2, /*noise_bytes=*/0};
// The CPU's copies share its cores, and a process that takes all of the machine's memory is killed
// rather than told. The noise is the arena's slack, a huge page, and what malloc takes unseen.
constexpr Traits kCpu{
    /*copy_cost_share=*/1, /*usable_share=*/0.9, /*holes=*/0, /*noise_bytes=*/8 << 20};

// With no stated limit, a step's target is this share of what the device can give.
constexpr double kDefaultShareOfCapacity = 0.9;
// Used and stranded memory together stay under this share. The rest is for NCCL, cuDNN and lazily
// loaded kernels, which allocate outside torch.
constexpr double kReservedShareOfCapacity = 0.94;
// No more is left for holes. Tensors that are larger still are a loss's, which has its own room.
constexpr double kMostHoleShareOfCapacity = 0.1;

// This share of the headroom is kept free, as the same op does not always take the same memory.
constexpr double kMarginShareOfHeadroom = 0.01;
// Headroom is ample while a step fills no more than this share of it. A first step keeps no more,
// since the loss may take three times its logits at once.
constexpr double kAmpleShareOfHeadroom = 0.25;
// A step's size is forecast from a few saves. An excess below this share may be an error of that,
// and if it is not, a few cheap drops deal with it.
constexpr double kForecastErrorShareOfHeadroom = 0.05;

// After a step has run out of memory, steps of its size fill this share of what it had reached.
constexpr double kShareAfterFailure = 0.75;
// A step's size is what it has saved by this many saves, as that is known early. One that has at
// least this share of a failed step's size counts as the same.
constexpr size_t kSavesThatShowTheSize = 8;
constexpr double kSameSizeShare = 0.9;

// What a step shows is remembered for between one and two times this many steps. It has to outlast
// an accumulation, whose first step allocates the gradients, but one spike must not count for ever.
constexpr int64_t kRememberedSteps = 64;
// Pinning a byte takes as long as copying it saves in about that many steps. So a step that could
// do without pins only in the first few of each such span, and all others run at an even pace.
constexpr int64_t kPinningSteps = 4;

// After a point that has never been seen, memory may rise this many times the largest rise so far.
// A backward node often makes two gradients where its op made one result.
constexpr double kUnknownRiseFactor = 2;
// A node that has never been seen may hold this many tensors of the size that it reads. A second
// derivative may hold more: softmax's has eight, and some small ones.
constexpr double kTensorsOfAnUnknownNode = 6, kTensorsOfASecondDerivative = 9;
// Points that are this many times as large as the same ones earlier in the step are another place
// in the model, and not a larger batch.
constexpr double kMaxGrowthWithinAStep = 8;
// The longest op and the most temporaries are taken over about a layer's decision points.
constexpr size_t kRecentPoints = 48;

// Prices and sizes are told apart in steps of about a fifth.
constexpr double kRanksPerDoubling = 4;
// A record waits for others to let go of its sources. Once this many newer units have come, the
// user is taken to be holding one for good. That bounds how many each choice has to pass over.
constexpr int64_t kPatienceUnits = 64;

// A chain of dropped records is in memory all at once when it is rebuilt, beside the records that
// chains start from. Their sum is least when each takes half of the headroom.
constexpr double kChainShareOfHeadroom = 0.5;
// With no other way out, a chain may hold this many of the largest save, which is about a layer.
constexpr size_t kChainRecordsWithoutOffloading = 6;
// Bounds the recursion of a rebuild, and the work of pricing one.
constexpr size_t kMaxChainLength = 32;

// A region comes back while the one after it is in use, and beside that one's temporaries. With
// headroom for fewer regions than this, backward would wait longer than a second run takes.
constexpr double kRegionsOfHeadroomToOffloadOne = 3;
// What the next few nodes of a backward pass read is not evicted, as it would come straight back.
constexpr size_t kExpectedNodes = 4;
// This many weights are fetched ahead at any price, as the device would otherwise wait for each.
constexpr size_t kExpectedWeights = 4;
// The others leave room for the most that the step has needed over about two layers of backward.
constexpr size_t kPointsThatReserveRoom = 512;

}  // namespace tse::plan
