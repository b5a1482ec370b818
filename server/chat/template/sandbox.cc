#include "server/chat/template/sandbox.h"

namespace caravan::jinja {

void Sandbox::ReserveBytes(size_t num_bytes) {
  if (num_bytes > limits_.max_memory_bytes - total_bytes_) {
    ThrowError("the memory limit of %d bytes is exceeded", limits_.max_memory_bytes);
  }
  total_bytes_ += num_bytes;
  if (reserve_memory_) reservation_status_ = reserve_memory_(total_bytes_);
  if (!reservation_status_.ok()) ThrowError("reserving %d bytes failed", total_bytes_);
}

void* Sandbox::AllocateBytes(size_t num_bytes) {
  num_bytes = (num_bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (num_bytes > free_bytes_.size()) AddBlock(num_bytes);
  void* const address = free_bytes_.data();
  free_bytes_ = free_bytes_.subspan(num_bytes);
  return address;
}

void Sandbox::AddBlock(size_t min_bytes) {
#ifdef __SANITIZE_ADDRESS__
  // With a block for each allocation, AddressSanitizer detects an overflow into the next one.
  const size_t block_bytes = min_bytes;
#else
  const size_t block_bytes = std::max(min_bytes, std::max<size_t>(16 << 10, total_bytes_ / 8));
#endif
  ReserveBytes(block_bytes);
  blocks_.push_back(std::make_unique_for_overwrite<std::byte[]>(block_bytes));
  free_bytes_ = {blocks_.back().get(), block_bytes};
}

void Sandbox::ThrowDepthError() const {
  ThrowError("the nesting depth limit of %d is exceeded", limits_.max_depth);
}

void Sandbox::ThrowStepError() const {
  ThrowError("the limit of %d steps is exceeded", limits_.max_steps);
}

}  // namespace caravan::jinja
