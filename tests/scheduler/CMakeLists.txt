add_library(scheduler_testing fake_draft_model.cc fake_runner.cc fake_tier.cc scheduler_harness.cc)
target_link_libraries(scheduler_testing PUBLIC caravan_engine caravan_testing)

add_library(grammar_testing constraints/grammar_fixture.cc)
target_link_libraries(grammar_testing PUBLIC caravan_scheduler)

caravan_test(scheduler_test
  SOURCES
    admission_test.cc bad_words_test.cc engine_test.cc fairness_test.cc loading_test.cc
    logits_processor_test.cc
    ngram_proposer_test.cc overlap_test.cc random_test.cc reporting_test.cc rope_length_test.cc
    scheduler_test.cc speculation_test.cc stop_string_test.cc
    constraints/constrained_decoding_test.cc constraints/grammar_source_test.cc
    constraints/json_schema_test.cc constraints/resource_limits_test.cc
  LIBRARIES caravan_disk_tier caravan_recorder grammar_testing scheduler_testing)
