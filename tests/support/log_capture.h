#pragma once

#include <functional>
#include <string>

#include "base/logging.h"
#include "gtest/gtest.h"

namespace caravan {

// Returns what the log writes to standard error while `function` runs, with `options` in effect.
inline std::string CaptureLogOutput(const LogOptions& options,
                                    const std::function<void()>& function) {
  testing::internal::CaptureStderr();
  ConfigureLogging(options);
  function();
  FlushLog();
  ConfigureLogging({});
  return testing::internal::GetCapturedStderr();
}

}  // namespace caravan
