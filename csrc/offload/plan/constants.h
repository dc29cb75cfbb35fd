// Every tuned number of `MemoryBudget`, with its reason. `benchmarks/sweep.py` shows what a change
// does.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tse::plan {

// The limit ---------------------------------------------------------------------------------------

// With no stated limit, a step aims for this share of what the device can give. The rest is for
// what libraries and other processes allocate by themselves.
constexpr double kDefaultShareOfCapacity = 0.9;

// Allocated and stranded memory together aim for this share of a card. Segments are rounded up, and
// an op may strand more before the next decision point.
constexpr double kUsableShareOfCard = 0.94;

// This share of the room is kept free, because the same op does not always take the same memory.
constexpr double kMarginShareOfRoom = 0.01;

// The process's memory moves by this much unseen: the arena's slack, a huge page, and what malloc
// takes between two looks.
constexpr size_t kCpuNoiseBytes = 8 << 20;

// Room is ample while a step has filled no more than this share of it. Until a backward pass has
// been seen, nothing more is kept, since the loss may take three times its logits at once.
constexpr double kAmpleShareOfRoom = 0.25;

// A loss holds about this many tensors of the logits' size at once.
constexpr double kTensorsOfALoss = 3;

// After a step has run out of memory, steps of its size fill this share of what it had reached.
constexpr double kShareAfterFailure = 0.75;

// A step's size is what it has saved by this many saves, as that is known early.
constexpr size_t kSavesThatShowTheSize = 8;

// A size that is at least this share of another counts as the same: a step's and a failed one's,
// say.
constexpr double kSameSizeShare = 0.9;

// Work that sizes itself, as a chunked loss does, gets this share of the room when memory is short.
// More would evict activations, which costs more than larger chunks gain.
constexpr double kShareOfRoomOnRequest = 0.5;

// Tensors are tried out on a card once it has less than this many times their size to spare. A
// trial splits a jump into no more than the second number of pieces.
constexpr size_t kTrialFactor = 2;
constexpr size_t kMaxTrialPieces = 16;

// A trial looks at no more than this many of the nodes that run before the next read.
constexpr size_t kNodesBetweenReads = 16;

// To make a hole for a tensor, only records of at least this share of its size are worth a cost.
// Smaller ones mostly leave more stranded memory.
constexpr double kShareThatMakesAHole = 0.5;

// Records are moved out of no more than this many stretches in one round. Each takes a
// snapshot of the allocator, and may fill the hole that the one before has made.
constexpr int kMaxClearings = 8;

// A loss that takes more than this share of a card's room cannot afford to lose a segment or two.
constexpr double kShareOfRoomOfALargeLoss = 0.5;
// From this share, a longer batch may soon make it so. That is worth the releases that are rare.
constexpr double kShareOfRoomOfANotableLoss = 0.3;

// Forecasts ---------------------------------------------------------------------------------------

// A jump is remembered for between one and two times this many steps. It has to outlast an
// accumulation, whose first step allocates the gradients, but one spike must not count for ever.
constexpr int64_t kRememberedSteps = 64;

// After a site that has never been seen, memory may rise this many times the largest jump so far.
// A backward node often makes two gradients where its op made one result.
constexpr double kUnknownJumpFactor = 2;

// Sites that are this many times as large as the same ones earlier in the step are another place in
// the model, and not a larger batch. Their jump is unknown.
constexpr double kMaxGrowthWithinAStep = 8;

// A step's size is forecast from a few saves. An excess below this share of the room may be an
// error of that, and if it is not, a few cheap drops deal with it.
constexpr double kForecastErrorShare = 0.05;

// The largest recent op, and the most recent temporaries, are those of between one and two times
// this many decision points. That is about a layer.
constexpr size_t kRecentPoints = 48;

// A node of backward makes about this many gradients before it frees anything. A longer run of
// allocations is that of several nodes, with frees between them.
constexpr int64_t kAllocationsOfANode = 3;

// Choosing ----------------------------------------------------------------------------------------

// Prices are ranked in steps of about a fifth. Within a step the oldest unit goes first, because
// backward needs it last.
constexpr double kRanksPerDoubling = 4;

// A record waits for others to let go of its sources. Once this many newer units have come, the
// user is taken to be holding one for good. That bounds how many each choice has to pass over.
constexpr int64_t kPatienceUnits = 64;

// A chain of dropped records is in memory all at once when it is rebuilt, beside the records that
// chains start from. Their sum is least when each takes half of the room.
constexpr double kChainShareOfRoom = 0.5;
// With no other way out, a chain may hold this many of the largest record, which is about a layer.
constexpr size_t kChainRecordsWithoutOffloading = 6;
// Bounds the recursion of a rebuild, and the work of pricing one.
constexpr size_t kMaxChainLength = 32;

// A region comes back while the one after it is in use, and beside that one's temporaries. With
// room for fewer regions than this, backward would wait longer than a second run takes.
constexpr double kRegionsOfRoomToOffloadOne = 3;

// What the next few nodes of a backward pass read is not evicted, as it would come straight back.
constexpr size_t kExpectedNodes = 4;

// Backward looks this many reads ahead for what to prefetch. That is several layers, and bounds the
// host's work at each read.
constexpr size_t kLookaheadUses = 1024;

// Until it has been measured, a disk is taken to write 1 GB/s.
constexpr double kUnmeasuredDiskSecondsPerByte = 1e-9;

// Recording ops -----------------------------------------------------------------------------------

// Bounds the ops of one replay, and the recursion when a chain of recipes is destroyed.
constexpr size_t kMaxReplayedOps = 24;

// A constant of up to this size is copied into a recipe, whatever `min_bytes` is. A tensor of the
// second size never is.
constexpr size_t kAlwaysCopiedBytes = 4096;
constexpr size_t kNeverCopiedBytes = 64 << 10;

// A constant that more ops than this read, such as a mask, is a table that lasts the whole pass.
constexpr int kReadsOfATable = 4;

// An accelerator times each kind of call this often, and the best time counts. Whatever disturbs a
// measurement only makes it longer.
constexpr int kTimingsOfEachKind = 3;

// For calls that have not been timed yet. These are about a large GPU's.
constexpr double kUntimedSecondsPerByte = 1e-12;
constexpr double kUntimedSecondsPerFlop = 1e-14;

}  // namespace tse::plan
