#include "cli/chat/message_reader.h"

#include <histedit.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cstdio>
#include <iostream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/utf8.h"

namespace caravan {

// Wraps libedit. It writes to standard error, so that standard output has only the replies.
class MessageReader::LineEditor {
 public:
  LineEditor() {
    constexpr int kMaxHistoryLines = 1000;
    // In the "C" locale, libedit discards non-ASCII input.
    std::setlocale(LC_CTYPE, "C.UTF-8");
    edit_line_ = el_init("caravan", stdin, stderr, stderr);
    HistEvent event;
    history(history_, &event, H_SETSIZE, kMaxHistoryLines);
    el_set(edit_line_, EL_HIST, history, history_);
    el_set(edit_line_, EL_EDITOR, "emacs");
    el_set(edit_line_, EL_SIGNAL, 1);  // Restores the terminal's mode before a signal's action.
    el_set(edit_line_, EL_CLIENTDATA, this);
    el_set(edit_line_, EL_PROMPT, GetPrompt);
  }
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;

  ~LineEditor() {
    el_end(edit_line_);
    history_end(history_);
  }

  const char* ReadLine(const char* prompt) {
    prompt_ = prompt;
    // Otherwise libedit prints the prompt first, and a Ctrl-D that follows it at once is lost.
    el_set(edit_line_, EL_PREP_TERM, 1);
    int num_bytes = 0;
    const char* const line = el_gets(edit_line_, &num_bytes);
    if (line == nullptr) {
      const bool is_interrupted = num_bytes < 0 && errno == EINTR;
      std::cerr << '\n';
      errno = is_interrupted ? EINTR : 0;
      return nullptr;
    }
    if (const std::string entry(absl::StripTrailingAsciiWhitespace(line)); !entry.empty()) {
      HistEvent event;
      history(history_, &event, H_ENTER, entry.c_str());
    }
    return line;
  }

 private:
  static const char* GetPrompt(EditLine* edit_line) {
    void* editor = nullptr;
    el_get(edit_line, EL_CLIENTDATA, &editor);
    return static_cast<LineEditor*>(editor)->prompt_;
  }

  History* const history_ = history_init();
  EditLine* edit_line_ = nullptr;
  const char* prompt_ = "";
};

MessageReader::MessageReader()
    : editor_(isatty(STDIN_FILENO) != 0 ? std::make_unique<LineEditor>() : nullptr) {}

MessageReader::~MessageReader() = default;

std::optional<std::string> MessageReader::ReadLine(const char* prompt) {
  std::string line;
  if (is_terminal()) {
    const char* const edited_line = editor_->ReadLine(prompt);
    if (edited_line == nullptr) return std::nullopt;
    line = edited_line;
  } else if (!std::getline(std::cin, line)) {
    errno = 0;
    return std::nullopt;
  }
  return std::string(absl::StripPrefix(absl::StripSuffix(absl::StripSuffix(line, "\n"), "\r"),
                                       kUtf8ByteOrderMark));
}

std::optional<std::string> MessageReader::ReadMessage() {
  constexpr absl::string_view kBlockDelimiter = R"(""")";
  std::optional<std::vector<std::string>> block_lines;
  while (true) {
    std::optional<std::string> line = ReadLine(block_lines ? "... " : ">>> ");
    if (!line && errno == EINTR) {
      block_lines.reset();
      continue;
    }
    if (!line && !block_lines) return std::nullopt;
    // The end of input also closes a block.
    if (!line || absl::StripAsciiWhitespace(*line) == kBlockDelimiter) {
      if (block_lines) return absl::StrJoin(*block_lines, "\n");
      block_lines.emplace();
    } else if (block_lines) {
      block_lines->push_back(*line);
    } else if (!absl::StripAsciiWhitespace(*line).empty()) {
      return line;
    }
  }
}

}  // namespace caravan
