#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "base/logging.h"
#include "base/status.h"

namespace caravan {
namespace {

constexpr char kConcurrentWriteHint[] = "retry when no other process is writing the file";

// Converts a SIGBUS in a registered mapping into an error message and exit status 1.
class BusErrorHandler {
 public:
  // The first call installs the handler.
  static BusErrorHandler& GetInstance() {
    static auto* const instance = new BusErrorHandler;
    return *instance;
  }

  void RegisterMapping(const MappedFile& file) {
    const std::scoped_lock lock(mutex_);
    mapped_files_.push_back(&file);
  }

  void UnregisterMapping(const MappedFile& file) {
    const std::scoped_lock lock(mutex_);
    std::erase(mapped_files_, &file);
  }

 private:
  BusErrorHandler() {
    struct sigaction action{};
    action.sa_sigaction = HandleSignal;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous_action_);
  }

  static void HandleSignal(int signal_number, siginfo_t* info, void* /*context*/) {
    BusErrorHandler& handler = GetInstance();
    const bool is_fault = info->si_code > 0;  // As opposed to kill(2).
    if (is_fault) handler.ExitIfRegistered(reinterpret_cast<uintptr_t>(info->si_addr));
    // After the return, a fault recurs and is delivered to the previous action.
    sigaction(signal_number, &handler.previous_action_, nullptr);
    if (!is_fault) raise(signal_number);
  }

  // A fault is synchronous and occurs while reading a mapping, never inside the allocator or under
  // mutex_, so both may be used. Exits with the lock held, so that concurrent faults log one error.
  void ExitIfRegistered(uintptr_t fault_address) {
    const std::scoped_lock lock(mutex_);
    for (const MappedFile* file : mapped_files_) {
      const absl::string_view bytes = file->bytes();
      if (fault_address - reinterpret_cast<uintptr_t>(bytes.data()) >= bytes.size()) continue;
      LogExitError(
          absl::StrFormat("%s was truncated or became unreadable while it was being read; %s",
                          file->path().string(), kConcurrentWriteHint));
      _exit(EXIT_FAILURE);
    }
  }

  std::mutex mutex_;
  std::vector<const MappedFile*> mapped_files_;  // Guarded by mutex_.
  struct sigaction previous_action_{};
};

}  // namespace

absl::StatusOr<std::unique_ptr<MappedFile>> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a FIFO would block until it has a writer.
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY | O_NONBLOCK));
  ASSIGN_OR_RETURN(const absl::Time modification_time, file.GetModificationTime());
  ASSIGN_OR_RETURN(const int64_t size_bytes, file.GetSizeBytes());
  absl::string_view bytes;
  if (size_bytes > 0) {  // mmap rejects a length of 0.
    const void* data = mmap(nullptr, size_bytes, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
    if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map " + path.string());
    bytes = absl::string_view(static_cast<const char*>(data), size_bytes);
  }
  return std::unique_ptr<MappedFile>(new MappedFile(std::move(file), bytes, modification_time));
}

MappedFile::MappedFile(File file, absl::string_view bytes, absl::Time modification_time)
    : file_(std::move(file)), bytes_(bytes), modification_time_(modification_time) {
  BusErrorHandler::GetInstance().RegisterMapping(*this);
}

MappedFile::~MappedFile() {
  BusErrorHandler::GetInstance().UnregisterMapping(*this);
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

absl::Status MappedFile::CheckUnmodified() const {
  ASSIGN_OR_RETURN(const int64_t size_bytes, file_.GetSizeBytes());
  ASSIGN_OR_RETURN(const absl::Time modification_time, file_.GetModificationTime());
  if (size_bytes == std::ssize(bytes_) && modification_time == modification_time_) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrFormat(
      "%s was %s while it was being read; %s", path().string(),
      size_bytes < std::ssize(bytes_) ? "truncated" : "modified", kConcurrentWriteHint));
}

void MappedFile::ReleasePages() const {
  madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

}  // namespace caravan
