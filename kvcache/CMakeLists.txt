add_library(caravan_kvcache
  block_pool.cc
  block_store.cc
  events/cache_mirror.cc
  events/event_log.cc
  events/kv_event.cc
  events/level_merger.cc
  kv_cache.cc
  prefix_tree.cc
  salt.cc
  tiers/block_assembler.cc
  tiers/block_directory.cc
  tiers/block_file.cc
  tiers/block_identity.cc
  tiers/block_load.cc
  tiers/disk_index.cc)
target_link_libraries(caravan_kvcache
  PUBLIC caravan_base absl::btree absl::flat_hash_map absl::synchronization
  PRIVATE absl::random_random PkgConfig::xxhash)
