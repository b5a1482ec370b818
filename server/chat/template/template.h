#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "base/byte_range.h"
#include "server/chat/template/limits.h"
#include "server/chat/template/value.h"

namespace caravan::jinja {

struct Program;

struct RenderOptions {
  Limits limits;
  ReserveMemoryCallback reserve_memory;
  absl::Time wall_time;  // For strftime_now.
};

struct RenderedText {
  std::string text;
  std::vector<ByteRange> caller_ranges;  // The bytes with Origin::kCaller, in order.
};

// A compiled Jinja template, which behaves as in the environment that transformers creates for chat
// templates. Immutable, and therefore thread-safe.
class Template {
 public:
  // Adds a rendering's variables to `variables`. Of two entries with one name, the later applies.
  using DefineVariables = absl::FunctionRef<void(Sandbox& sandbox, Dict& variables)>;

  // A syntax error or an unsupported construct is INVALID_ARGUMENT, and includes the line.
  static absl::StatusOr<Template> Compile(absl::string_view source);

  Template(Template&&) noexcept;
  Template& operator=(Template&&) noexcept;
  ~Template();

  // An error of the template, or an exceeded limit, is INVALID_ARGUMENT and includes the line. An
  // error of `options.reserve_memory` is returned unchanged.
  absl::StatusOr<RenderedText> Render(DefineVariables define_variables,
                                      const RenderOptions& options) const;

  bool ReadsVariable(absl::string_view name) const;

 private:
  Template();

  std::unique_ptr<Sandbox> arena_;  // Owns the syntax tree.
  std::unique_ptr<const Program> program_;
};

}  // namespace caravan::jinja
