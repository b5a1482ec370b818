caravan_test(server_test
  SOURCES admission_controller_test.cc memory_budget_test.cc request_validator_test.cc
          wire_format_test.cc
  LIBRARIES caravan_access caravan_requests)

caravan_test(chat_test
  SOURCES chat/chat_output_parser_test.cc chat/chat_renderer_test.cc
  LIBRARIES caravan_chat)

caravan_test(access_test
  SOURCES access_test.cc browser_policy_test.cc http_listener_test.cc tenant_counters_test.cc
  LIBRARIES caravan_http caravan_recorder)

add_subdirectory(chat_template)
