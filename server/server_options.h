#pragma once

#include <functional>
#include <string>

#include "absl/strings/string_view.h"
#include "server/access/address.h"
#include "server/access/admission_controller.h"
#include "server/access/security.h"

namespace caravan {

using MessageFormatter = std::function<std::string(absl::string_view message)>;

struct ServerOptions {
  ListenAddresses listen;
  SecurityConfig security;
  QuotaLimits quota;

  // The topic of the KV events on `listen.kv_events`. Empty selects kv@MODEL.
  std::string kv_events_topic;
  // Publishes vLLM's sha256_cbor block hashes instead of Caravan's 64-bit hashes.
  bool kv_events_use_sha256_cbor = false;
  // Also publishes the blocks of requests that have a cache_salt, together with that salt.
  bool kv_events_include_salts = false;

  // A call is cancelled if its client leaves a message unread for this long.
  double stall_timeout_seconds = 60;
  // The server fails if the engine has work and completes no step for this long.
  double step_timeout_seconds = 300;

  // If set, rewrites each error message before it is sent to a client. cli/ uses it to replace
  // option names with flags. Called from any thread.
  MessageFormatter format_error_message;
};

}  // namespace caravan
