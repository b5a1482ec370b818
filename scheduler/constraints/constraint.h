#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace caravan {

// The set of texts that an output may be, independent of the protocol. The kinds from kLiteral
// onward compose formats, such as a tool call or a reasoning block that precedes the content.
struct Constraint {
  enum class Kind : uint8_t {
    kJsonSchema,  // `text` is a JSON schema. The output lists properties in its order.
    kJsonObject,  // Any JSON object.
    kRegex,       // `text` is a regular expression that must match the whole output.
    kGrammar,     // `text` is a GBNF grammar with a rule named root.
    kChoices,     // One of `choices`.

    kLiteral,      // Exactly `text`.
    kMarker,       // The special token whose text is `text`, if there is one; otherwise kLiteral.
    kUntilMarker,  // Any text that does not contain the marker `text`, and then that marker.
    kTextWithoutMarker,  // Like kUntilMarker, without the marker at the end.
    kWhitespace,         // Up to 4 spaces and line feeds, or none.
    kSequence,           // Each of `children`, in order.
    kAlternatives,       // One of `children`.
    kOptional,           // Each of `children` in order, or nothing.
    kZeroOrMore,         // Each of `children` in order, any number of times.
  };

  Kind kind = Kind::kJsonObject;
  std::string text;
  std::vector<std::string> choices;
  std::vector<Constraint> children;
  // The request's field, for error messages. If it is empty, the parent's field applies.
  std::string field;
};

// Sets the size of one charge in a tenant's memory account. An error leaves the size unchanged. The
// charge is released when the function is destroyed. Not thread-safe.
using ChargeResizer = std::move_only_function<absl::Status(int64_t num_bytes)>;

// Creates a charge of 0 bytes in one tenant's memory account. Thread-safe.
using ChargeFactory = std::function<ChargeResizer()>;

}  // namespace caravan
