add_library(caravan_scheduler
  admission_queue.cc
  backfill_policy.cc
  bad_words/automaton.cc
  bad_words/vocabulary_index.cc
  batch_builder.cc
  block_loader.cc
  constrained_steps.cc
  constraints/compiled_grammar.cc
  constraints/mask_scheduler.cc
  constraints/resource_meter.cc
  constraints/sequence_matcher.cc
  constraints/worker_pool.cc
  fair_share.cc
  inspection.cc
  loading_steps.cc
  logits_processor.cc
  logits_state.cc
  request.cc
  request_memory.cc
  reservation_policy.cc
  scheduler.cc
  speculation/acceptance_model.cc
  speculation/draft_builder.cc
  speculation/draft_policy.cc
  speculation/model_proposer.cc
  speculation/ngram_proposer.cc
  speculation/speculator.cc
  speculation/step_cost_model.cc
  tenant_queues.cc
  wait_reason_tracker.cc)
target_link_libraries(caravan_scheduler PUBLIC
  caravan_kvcache absl::btree absl::flat_hash_map absl::flat_hash_set absl::node_hash_map
  caravan_grammar_source
  PRIVATE PkgConfig::utf8proc xgrammar Threads::Threads)
# constraints/resource_meter.cc defines the wrappers of operator new and operator delete.
target_link_options(caravan_scheduler INTERFACE
  LINKER:--wrap=_Znwm,--wrap=_ZdlPv,--wrap=_ZdlPvm,--undefined=__wrap__Znwm)

# Translates constraints to EBNF.
add_library(caravan_grammar_source
  constraints/character_set.cc
  constraints/gbnf.cc
  constraints/grammar_builder.cc
  constraints/grammar_source.cc
  constraints/json_grammar.cc
  constraints/json_schema.cc
  constraints/number_grammar.cc
  constraints/pattern_scanner.cc
  constraints/regex.cc
  constraints/schema_document.cc
  constraints/schema_values.cc)
target_link_libraries(caravan_grammar_source
  PUBLIC caravan_base PRIVATE absl::btree absl::flat_hash_map absl::int128 PkgConfig::utf8proc)
