#pragma once

// The interface between a transport and the APIs. It does not depend on gRPC.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/access/memory_budget.h"

namespace caravan {

class RequestLogEntry;

// Schedules a call to poll its responder. Non-blocking, and safe on any thread, even after the call
// has ended.
using Waker = std::function<void()>;

// The per-call state that a method's handler receives with the request.
struct CallContext {
  std::string tenant;  // TenantIdentity::id.

  // Covers the parsed request. The handler adds its temporary allocations and an immediate
  // response. It is released after the responder's first poll.
  MemoryCharge working_memory;

  Waker wake;
  // Ends the call with an error, even if a write is pending. Thread-safe, like `wake`.
  std::function<void(absl::Status)> abort;

  // Set only for CallKind::kGeneration.
  std::string request_id;
  std::shared_ptr<RequestLogEntry> log_entry;
};

// Produces the responses of one call, independently of completion queues. It is destroyed when the
// call finishes, is cancelled or exceeds its deadline.
template <typename Response>
class Responder {
 public:
  // With neither field set, no response is ready. A unary method sets both together.
  struct PollResult {
    std::optional<Response> message;
    std::optional<absl::Status> final_status;  // On error, `message` is not sent.
  };

  virtual ~Responder() = default;

  // Called after each wake-up and after each completed write, by one thread at a time.
  virtual PollResult Poll() = 0;
};

template <typename Response>
using StatusOrResponder = absl::StatusOr<std::unique_ptr<Responder<Response>>>;

// Sends one message that is already complete.
template <typename Response>
class ImmediateResponder final : public Responder<Response> {
 public:
  explicit ImmediateResponder(Response message) : message_(std::move(message)) {}

  typename Responder<Response>::PollResult Poll() override {
    return {std::move(message_), absl::OkStatus()};
  }

 private:
  Response message_;
};

}  // namespace caravan
