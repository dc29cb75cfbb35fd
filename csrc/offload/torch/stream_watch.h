// Knows which streams have used a storage.
//
// Note [Streams that we did not save on]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Plain autograd holds a saved tensor until backward, so a program may use it on any stream with no
// `record_stream`, as long as the streams join before then. We free it earlier, and so must wait
// for those streams ourselves. Waiting for all streams would undo the overlap of FSDP's gathers or
// of a data loader's copies. So we note the stream of each op that takes the storage, in any grad
// mode and on any thread, and of each call of `Tensor.data_ptr`, which is how Triton launches.
//
// That costs about a microsecond for each op, so it begins only once the program has switched
// streams. To learn of that, we wrap the few functions by which Python does so. A stream that only
// C++ code ever makes current is not seen before then.
#pragma once

#include <c10/core/Storage.h>

#include <memory>

namespace tse::offload {

// Uses are noted for as long as anybody holds a result of this, which needs the GIL.
std::shared_ptr<void> watch_streams();

// For a storage that is about to be copied or dropped. The current stream waits for the others that
// have used it, and its memory is not used again until all of them are done.
void wait_for_users(const c10::Storage& storage);

}  // namespace tse::offload
