#include "scheduler/tenant_queues.h"

#include "absl/strings/str_format.h"

namespace caravan {

void TenantQueues::AddRequest(Request& request) {
  auto& [name, tenant] = *tenants_.try_emplace(request.params().tenant).first;
  request.tenant = &tenant;
  if (tenant.num_requests++ > 0) return;
  tenant.name = name;
  tenant.admission_stamp = tenant.prefill_stamp = ++last_stamp_;
  if (name == last_removed_tenant_name_)
    tenant.estimated_output_tokens = last_removed_estimated_output_tokens_;
}

void TenantQueues::RemoveRequest(Request& request) {
  Tenant& tenant = *std::exchange(request.tenant, nullptr);
  if (--tenant.num_requests > 0) return;
  last_removed_tenant_name_ = request.params().tenant;
  last_removed_estimated_output_tokens_ = tenant.estimated_output_tokens;
  tenants_.erase(request.params().tenant);
}

void TenantQueues::RecordStageChange(Sequence& sequence, Stage new_stage) {
  Tenant& tenant = *sequence.request.tenant;
  if (!tenant.queue.empty()) queued_tenants_.erase(tenant.rank());
  num_running_tenants_ -= tenant.num_running_sequences > 0;

  if (IsQueued(sequence.stage)) tenant.queue.erase(&sequence);
  if (IsQueued(new_stage)) tenant.queue.insert(&sequence);
  num_queued_sequences_ += IsQueued(new_stage) - IsQueued(sequence.stage);
  num_paused_sequences_ += (new_stage == Stage::kPaused) - (sequence.stage == Stage::kPaused);
  tenant.num_running_sequences +=
      (new_stage == Stage::kRunning) - (sequence.stage == Stage::kRunning);
  if (new_stage == Stage::kRunning || new_stage == Stage::kLoading) {
    tenant.admission_stamp = ++last_stamp_;
  }

  num_running_tenants_ += tenant.num_running_sequences > 0;
  if (!tenant.queue.empty()) queued_tenants_.emplace(tenant.rank(), &tenant);
}

absl::Status TenantQueues::CheckInvariants(int num_active_requests) const {
  int num_requests = 0;
  int num_running_tenants = 0;
  size_t num_queued_tenants = 0;
  for (const auto& [name, tenant] : tenants_) {
    if (tenant.num_requests == 0) {
      return absl::InternalError(absl::StrFormat("tenant \"%s\" has num_requests=0", name));
    }
    if (queued_tenants_.contains(tenant.rank()) == tenant.queue.empty()) {
      return absl::InternalError(absl::StrFormat(
          "tenant \"%s\" has %d queued sequences, which queued_tenants_ contradicts", name,
          tenant.queue.size()));
    }
    num_requests += tenant.num_requests;
    num_running_tenants += tenant.num_running_sequences > 0;
    num_queued_tenants += !tenant.queue.empty();
  }
  if (num_requests != num_active_requests || num_running_tenants != num_running_tenants_ ||
      num_queued_tenants != queued_tenants_.size()) {
    return absl::InternalError(absl::StrFormat(
        "num_requests=%d, num_running_tenants=%d, num_queued_tenants=%d; expected %d, %d and %d",
        num_requests, num_running_tenants, num_queued_tenants, num_active_requests,
        num_running_tenants_, queued_tenants_.size()));
  }
  return absl::OkStatus();
}

}  // namespace caravan
