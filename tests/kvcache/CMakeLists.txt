caravan_test(kvcache_test
  SOURCES block_directory_test.cc block_formats_test.cc disk_index_test.cc event_log_test.cc
    kv_cache_test.cc salt_test.cc
  LIBRARIES caravan_kvcache)
