#include "file_homes.h"

#ifdef __linux__

#include <c10/core/CPUAllocator.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "file_space.h"
#include "fork_safe_mutex.h"
#include "offload/cpu/mapped_pages.h"

namespace tse::offload {
namespace {

constexpr int kMadvisePopulateRead =
    22;  // From Linux 5.14. Before, the pages come as they are read.

[[noreturn]] void throw_home_error(const char* what) {
  const int error = errno;
  const std::string message = c10::str("cannot ", what, " the file for weights: ", strerror(error));
  PyErr_SetObject(PyExc_OSError, py::make_tuple(error, message).ptr());
  throw py::error_already_set();
}

struct HomeFile {
  explicit HomeFile(int borrowed) : descriptor(fcntl(borrowed, F_DUPFD_CLOEXEC, 0)) {
    if (descriptor < 0) {
      throw_home_error("open");
    }
    // Btrfs would otherwise need new space for each write through the mapping.
    if (int flags = 0; ioctl(descriptor, FS_IOC_GETFLAGS, &flags) == 0) {
      flags |= FS_NOCOW_FL;
      (void)ioctl(descriptor, FS_IOC_SETFLAGS, &flags);
    }
  }
  ~HomeFile() {
    close_file(descriptor);
  }

  const int descriptor;
  off_t nbytes = 0;
};

// The whole pages within some bytes.
struct WholePages {
  WholePages(const void* data, size_t size) {
    const auto page = uintptr_t(sysconf(_SC_PAGESIZE));
    const uintptr_t first = (uintptr_t(data) + page - 1) / page * page;
    start = reinterpret_cast<char*>(first);
    nbytes = std::max((uintptr_t(data) + size) / page * page, first) - first;
  }

  bool map(int flags, int descriptor, off_t position) const {
    const int access = PROT_READ | PROT_WRITE;
    return mmap(start, nbytes, access, flags | MAP_FIXED, descriptor, position) != MAP_FAILED;
  }

  char* start;
  size_t nbytes;
};

// Memory whose pages have been replaced. The storage's DataPtr owns this, through its address.
struct FileHome {
  WholePages pages;
  std::shared_ptr<HomeFile> file;
  off_t position;
  bool is_shared;
  c10::DataPtr original;

  static std::map<const void*, FileHome>& all() {
    static auto* homes = [] {
      fork_safe_mutex<FileHome>();
      pthread_atfork(nullptr, nullptr, [] {
        for (auto& [address, home] : all()) {
          home.unshare();
        }
      });
      return new std::map<const void*, FileHome>;
    }();
    return *homes;
  }

  void unshare() {
    if (std::exchange(is_shared, false)) {
      TORCH_INTERNAL_ASSERT(pages.map(MAP_PRIVATE, file->descriptor, position));
    }
  }

  // The owner gets back the kind of memory that it gave. Others may still read a mapped file's.
  static void free(void* address) {
    std::unique_lock lock(fork_safe_mutex<FileHome>());
    const auto entry = all().extract(address);
    FileHome& home = entry.mapped();
    const bool is_allocated = home.original.get_context() == address;
    const bool is_restored =
        is_allocated
            ? home.pages.map(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
            : !home.is_shared || home.pages.map(MAP_PRIVATE, home.file->descriptor, home.position);
    if (!is_restored) {
      (void)home.original.release_context();
    }
    lock.unlock();
  }
};

class MappedWeight final : public Weight {
 public:
  MappedWeight(const c10::Storage& storage, Kind kind, std::shared_ptr<HomeFile> file)
      : Weight(storage, kind), pages_(storage.data(), nbytes), file_(std::move(file)) {
    const std::lock_guard lock(fork_safe_mutex<FileHome>());
    const auto home = FileHome::all().find(storage.data());
    if (storage.data_ptr().get_deleter() == &FileHome::free && home->second.is_shared) {
      file_ = nullptr;  // An earlier Weight gave it a home.
      unmap_pages();
    }
  }

  ~MappedWeight() override {
    set_place(Place::kOnDevice);
  }

  Place place() const override {
    return place_;
  }

  bool has_home() const override {
    return !file_;
  }

  std::shared_ptr<Departure> start_leaving() override {
    if (const auto storage = live_storage(); storage && place_ == Place::kOnDevice) {
      make_home(storage);
    } else {
      drop();
    }
    return no_departure(place_ == Place::kAtHome);
  }

  void drop() override {
    if (const auto storage = live_storage(); storage && place_ != Place::kOnDevice) {
      unmap_pages();
    }
  }

  void prefetch() override {
    constexpr size_t kReadAheadBytes = 1 << 20;  // The kernel cuts a longer request short.
    if (const auto storage = live_storage(); storage && place_ == Place::kAtHome) {
      for (size_t done = 0; done < pages_.nbytes; done += kReadAheadBytes) {
        madvise(
            pages_.start + done, std::min(kReadAheadBytes, pages_.nbytes - done), MADV_WILLNEED);
      }
      set_place(Place::kArriving);
    }
  }

  // Here a use brings the pages in whether or not they were prefetched.
  void prepare_use() override {
    if (const auto storage = is_absent() ? live_storage() : c10::Storage()) {
      set_place(Place::kCached);
      const py::gil_scoped_release no_gil;
      madvise(pages_.start, pages_.nbytes, kMadvisePopulateRead);
    }
  }

 private:
  // It keeps the GIL, so that no other thread starts a write between the copy and the mapping.
  void make_home(const c10::Storage& storage) {
    const void* address = storage.data();
    const bool was_inherited = storage.data_ptr().get_deleter() == &FileHome::free;
    if (!was_inherited && overlaps_a_home(address)) {
      return release();
    }
    const off_t position = file_->nbytes;
    for (size_t done = 0; done < pages_.nbytes;) {
      const auto count = pwrite(
          file_->descriptor, pages_.start + done, pages_.nbytes - done, position + off_t(done));
      if (count < 0 && errno != EINTR) {
        throw_home_error("write");
      }
      done += size_t(std::max<ssize_t>(count, 0));
    }
    if (!pages_.map(MAP_SHARED, file_->descriptor, position)) {
      throw_home_error("map");
    }
    file_->nbytes += off_t(pages_.nbytes);
    const std::lock_guard lock(fork_safe_mutex<FileHome>());
    void* data = const_cast<void*>(address);
    auto original = was_inherited ? std::move(FileHome::all().at(address).original)
                                  : exchange_memory(storage, {data, data, &FileHome::free, device});
    FileHome::all().insert_or_assign(
        address, FileHome{pages_, std::move(file_), position, true, std::move(original)});
    set_place(Place::kAtHome);
  }

  // Two storages can be slices of one mapped file.
  bool overlaps_a_home(const void* address) const {
    const std::lock_guard lock(fork_safe_mutex<FileHome>());
    const auto after = FileHome::all().lower_bound(static_cast<const char*>(address) + nbytes);
    if (after == FileHome::all().begin()) {
      return false;
    }
    const WholePages& before = std::prev(after)->second.pages;
    return before.start + before.nbytes > address;
  }

  void unmap_pages() {
    madvise(pages_.start, pages_.nbytes, MADV_DONTNEED);
    set_place(Place::kAtHome);
  }

  bool is_absent() const {
    return place_ == Place::kAtHome || place_ == Place::kArriving;
  }

  void set_place(Place place) {
    MappedPages::absent_bytes -= is_absent() ? pages_.nbytes : 0;
    MappedPages::arriving_bytes -= place_ == Place::kArriving ? pages_.nbytes : 0;
    place_ = place;
    MappedPages::absent_bytes += is_absent() ? pages_.nbytes : 0;
    MappedPages::arriving_bytes += place_ == Place::kArriving ? pages_.nbytes : 0;
    TORCH_INTERNAL_ASSERT(place != Place::kLeaving && (place == Place::kOnDevice || !file_));
  }

  const WholePages pages_;
  std::shared_ptr<HomeFile> file_;  // Until it has a home.
  Place place_ = Place::kOnDevice;
};

class FileHomes final : public Homes {
 public:
  FileHomes(int descriptor, AddressRanges private_files)
      : file_(std::make_shared<HomeFile>(descriptor)), private_files_(std::move(private_files)) {}

 private:
  std::shared_ptr<Weight> make_weight(const c10::Storage& storage, Weight::Kind kind) override {
    TORCH_CHECK(storage.device().is_cpu(), "these homes are for the CPU");
    const auto& memory = storage.data_ptr();
    const WholePages pages(memory.get(), storage.nbytes());
    const auto holds_it = [&, start = uintptr_t(pages.start)](const auto& range) {
      return range.first <= start && start + pages.nbytes <= range.second;
    };
    const auto deleter = memory.get_deleter();
    const bool is_allocated = memory.get() == memory.get_context() &&
                              (deleter == c10::GetCPUAllocator()->raw_deleter() ||
                               deleter == c10::GetDefaultCPUAllocator()->raw_deleter());
    const bool is_private = is_allocated || deleter == &FileHome::free ||
                            std::any_of(private_files_.begin(), private_files_.end(), holds_it);
    return is_private && pages.nbytes > 0 ? std::make_shared<MappedWeight>(storage, kind, file_)
                                          : nullptr;
  }

  const std::shared_ptr<HomeFile> file_;
  const AddressRanges private_files_;
};

}  // namespace

std::shared_ptr<Homes> make_file_homes(int descriptor, AddressRanges private_files) {
  return std::make_shared<FileHomes>(descriptor, std::move(private_files));
}

}  // namespace tse::offload

#else

namespace tse::offload {

std::shared_ptr<Homes> make_file_homes(int /*descriptor*/, AddressRanges /*private_files*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "a budget can manage weights on the CPU only under Linux");
}

}  // namespace tse::offload

#endif
