#pragma once

#include <memory>
#include <optional>
#include <string>

namespace caravan {

// Reads the user's messages from standard input. A message is one non-blank line, or the lines
// between two lines of three double quotes. A terminal gets a prompt, line editing and recall.
class MessageReader {
 public:
  MessageReader();
  ~MessageReader();

  bool is_terminal() const { return editor_ != nullptr; }

  // Returns nullopt at end of input. On a terminal, SIGINT discards the unfinished message.
  std::optional<std::string> ReadMessage();

 private:
  class LineEditor;

  // The result has no line ending. After SIGINT it is nullopt, and errno is EINTR.
  std::optional<std::string> ReadLine(const char* prompt);

  std::unique_ptr<LineEditor> editor_;
};

}  // namespace caravan
