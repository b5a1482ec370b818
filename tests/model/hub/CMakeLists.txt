pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)

caravan_test(hub_test
  SOURCES hub_cache_test.cc hub_client_test.cc hub_test.cc mock_hub.cc
  LIBRARIES caravan_hub caravan_test_models absl::synchronization OpenSSL::Crypto
            PkgConfig::httplib)
