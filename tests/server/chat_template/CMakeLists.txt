caravan_test(chat_template_test
  SOURCES chat_template_test.cc control_token_test.cc interpreter_test.cc
  LIBRARIES caravan_chat_template caravan_jinja)

# Built only on request, for oracle.py.
add_executable(chat_template_driver EXCLUDE_FROM_ALL driver.cc)
target_link_libraries(chat_template_driver PRIVATE caravan_chat_template)
