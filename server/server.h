#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "scheduler/stats.h"
#include "server/engine/loaded_model.h"
#include "server/server_options.h"

namespace caravan {

// Serves a loaded model until destruction, which ends the open requests with UNAVAILABLE.
class Server {
 public:
  using FailureCallback = std::function<void(const absl::Status&)>;

  // If the device fails or hangs, the server stops admitting requests and calls `on_failure` once,
  // from another thread. The destructor blocks while a step hangs.
  static absl::StatusOr<std::unique_ptr<Server>> Start(LoadedModel model, ServerOptions options,
                                                       FailureCallback on_failure = nullptr);
  ~Server();

  // The bound addresses, in which port 0 is replaced by the assigned port. `control` is empty if
  // that port is closed; see SecurityConfig::AllowsControlPort. `http` is empty if the HTTP port
  // is disabled.
  const ListenAddresses& addresses() const { return addresses_; }
  IterationStats GetLatestStats() const;

  // Reads the keys, certificates and CAs again, and logs the result. If any file is invalid, all
  // of the previous credentials stay in use. Open generation requests continue.
  absl::Status ReloadCredentials();

  // Makes health checks fail and new requests get UNAVAILABLE. Open requests continue.
  void StopAdmitting();
  // Counts the generation requests that have not delivered their last message.
  int CountOpenRequests() const;
  // The GetMonotonicTime() at which the latest generation request arrived, admitted or not.
  absl::Time GetLastRequestTime() const;

 private:
  struct Components;

  Server() = default;

  std::unique_ptr<Components> components_;
  ListenAddresses addresses_;
};

}  // namespace caravan
