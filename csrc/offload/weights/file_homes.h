// Homes for the CPU's weights, in a nameless file.
//
// Note [A home in a file]
// ~~~~~~~~~~~~~~~~~~~~~~~
// The first time that a weight leaves, its whole pages are written to the file, and a shared
// mapping of the file takes their place at the same address. So its address and alignment never
// change, and whoever holds the address, such as NumPy or another thread, notices nothing. From
// then on leaving only unmaps pages, which loses no write, and the page cache holds them for as
// long as it can.
//
// The bytes are written before they are mapped, so a full disk is an error then and no SIGBUS
// later. A forked child maps the file privately, so its writes stay its own. It does see what its
// parent writes later, to the pages that it has not written itself.
#pragma once

#include "weight.h"

namespace tse::offload {

// The homes take a copy of the descriptor, whose file must be empty. `private_files` are the ranges
// of addresses at which files are mapped privately, as safetensors and `torch.load` do. Weights
// that lie there can be managed, as can those from torch's allocator. It needs Linux.
using AddressRanges = std::vector<std::pair<uintptr_t, uintptr_t>>;
std::shared_ptr<Homes> make_file_homes(int descriptor, AddressRanges private_files);

}  // namespace tse::offload
