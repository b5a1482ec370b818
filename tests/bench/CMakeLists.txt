add_executable(step_bench step_bench.cc)
target_link_libraries(step_bench PRIVATE caravan_server benchmark::benchmark)

add_executable(scheduler_bench scheduler_bench.cc)
target_link_libraries(scheduler_bench PRIVATE caravan_scheduler benchmark::benchmark)

add_executable(authentication_bench authentication_bench.cc)
target_link_libraries(authentication_bench PRIVATE caravan_access benchmark::benchmark)

add_executable(paced_server paced_server.cc)
target_link_libraries(paced_server PRIVATE caravan_server)
