add_library(caravan_hub
  http_client.cc
  hub.cc
  hub_cache.cc
  hub_client.cc
  hub_file.cc
  hub_settings.cc
  retry_policy.cc
  snapshot.cc)
target_link_libraries(caravan_hub
  PUBLIC caravan_checkpoint absl::flat_hash_map
  PRIVATE CURL::libcurl OpenSSL::Crypto spdlog::spdlog)
