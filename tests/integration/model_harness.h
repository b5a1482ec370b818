#pragma once

#include "server/engine/loaded_model.h"
#include "tests/scheduler/scheduler_harness.h"

namespace caravan {

// A real model with a scheduler whose iterations the test runs.
struct ModelHarness {
  explicit ModelHarness(const EngineOptions& options)
      : model(LoadModel(options).value()),
        scheduler(model.scheduler_options, *model.runner, model.tokenizer.get(),
                  *model.vocabulary) {}

  LoadedModel model;
  SchedulerHarness scheduler;
};

}  // namespace caravan
