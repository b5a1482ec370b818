#include "cli/flags/request_flags.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/utf8.h"
#include "cli/flags/text_flags.h"
#include "cli/flags/value_flags.h"
#include "cli/parsing/numbers.h"

namespace caravan {
namespace {

// Adds a flag that calls `setter` only if `flag` is on the command line.
template <typename Message, typename Value>
CLI::Option* AddFieldFlag(CLI::App& app, const std::string& flag, Message& message,
                          void (Message::*setter)(Value), const std::string& help) {
  return app.add_option_function<Value>(
      flag, [&message, setter](const Value& value) { (message.*setter)(value); }, help);
}

// Adds a repeatable flag. Each occurrence takes one argument, so it never consumes PROMPT.
template <typename RepeatedField>
CLI::Option* AddRepeatedFieldFlag(CLI::App& app, const std::string& flag, RepeatedField* field,
                                  const std::string& help) {
  using Values = std::vector<typename RepeatedField::value_type>;
  const auto append_values = [field](const Values& values) {
    field->Add(values.begin(), values.end());
  };
  return app.add_option_function<Values>(flag, append_values, help)->allow_extra_args(false);
}

void AddSamplingFlags(CLI::App& app, v1::Sampling& sampling) {
  using v1::Sampling;
  AddFieldFlag(app, "--temperature", sampling, &Sampling::set_temperature,
               "0 selects greedy decoding. The default is 0, or 1 with --top-k, --top-p, --min-p "
               "or --seed");
  AddFieldFlag(app, "--top-k", sampling, &Sampling::set_top_k,
               "Sample from this many highest-probability tokens");
  AddFieldFlag(app, "--top-p", sampling, &Sampling::set_top_p,
               "Sample from the top tokens whose cumulative probability reaches this value");
  AddFieldFlag(app, "--min-p", sampling, &Sampling::set_min_p,
               "Sample from tokens with at least this fraction of the top token's probability");
  AddFieldFlag(app, "--seed", sampling, &Sampling::set_seed, "Seed for reproducible sampling");
  AddFieldFlag(app, "--repetition-penalty", sampling, &Sampling::set_repetition_penalty,
               "A value above 1 penalizes tokens that occur in the prompt or the output");
  AddFieldFlag(app, "--presence-penalty", sampling, &Sampling::set_presence_penalty,
               "Subtract this from the logit of each token that occurs in the output");
  AddFieldFlag(app, "--frequency-penalty", sampling, &Sampling::set_frequency_penalty,
               "Subtract this from a token's logit once per occurrence in the output");
}

void AddConstraintFlags(CLI::App& app, v1::GenerateRequest& request) {
  const auto get_constraint = [&request] { return request.mutable_constraint(); };
  std::vector<CLI::Option*> options;
  options.append_range(
      AddTextFlags(app, "--json-schema", "Generate JSON that matches this schema",
                   [=](const std::string& text) { get_constraint()->set_json_schema(text); }));
  options.push_back(app.add_flag_callback(
      "--json-object", [=] { get_constraint()->set_json_object(true); },
      "Generate any JSON object"));
  options.push_back(app.add_option_function<std::string>(
      "--regex", [=](const std::string& text) { get_constraint()->set_regex(text); },
      "Generate text that matches this regular expression"));
  options.append_range(
      AddTextFlags(app, "--grammar", "Generate text that matches this EBNF grammar",
                   [=](const std::string& text) { get_constraint()->set_grammar(text); }));
  options.push_back(app.add_option_function<std::vector<std::string>>(
                           "--choices",
                           [=](const std::vector<std::string>& choices) {
                             get_constraint()->mutable_choices()->Add(choices.begin(),
                                                                      choices.end());
                           },
                           "Generate one of these texts; repeat the flag for each text")
                        ->allow_extra_args(false));
  for (size_t i = 0; i < options.size(); ++i) {
    for (size_t j = 0; j < i; ++j) options[i]->excludes(options[j]);
  }
}

absl::Status ParseLogitBias(const std::vector<std::string>& entries, v1::Sampling& sampling) {
  for (const std::string& entry : entries) {
    const std::pair<std::string, std::string> id_and_bias =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const absl::StatusOr<int64_t> token_id = ParseInt64(id_and_bias.first);
    const absl::StatusOr<double> bias = ParseFiniteNumber(id_and_bias.second);
    if (!token_id.ok() || !std::in_range<int32_t>(*token_id) || !bias.ok()) {
      return InvalidArgument("--logit-bias takes ID=BIAS, such as 42=-1.5, not \"%s\"", entry);
    }
    (*sampling.mutable_logit_bias())[*token_id] = *bias;
  }
  return absl::OkStatus();
}

// Protobuf string fields must be valid UTF-8.
absl::Status CheckStringFields(const v1::GenerateRequest& request) {
  RETURN_IF_ERROR(CheckUtf8("the prompt", request.prompt()));
  RETURN_IF_ERROR(CheckUtf8("--regex", request.constraint().regex()));
  for (const std::string& choice : request.constraint().choices()) {
    RETURN_IF_ERROR(CheckUtf8("--choices", choice));
  }
  for (const std::string& stop : request.stop()) RETURN_IF_ERROR(CheckUtf8("--stop", stop));
  for (const std::string& word : request.bad_words()) {
    RETURN_IF_ERROR(CheckUtf8("--bad-words", word));
  }
  RETURN_IF_ERROR(CheckUtf8("--request-id", request.request_id()));
  RETURN_IF_ERROR(CheckUtf8("--adapter", request.adapter()));
  return CheckUtf8("--cache-salt", request.cache_salt());
}

}  // namespace

CLI::Option* AddPromptFlags(CLI::App& app, v1::GenerateRequest& request) {
  CLI::Option* const prompt_option = app.add_option("PROMPT", *request.mutable_prompt(),
                                                    "The prompt text [all of standard input]");
  AddRepeatedFieldFlag(app, "--prompt-token-ids", request.mutable_prompt_token_ids(),
                       "The prompt as token ids: ID,ID,...")
      ->delimiter(',')
      ->excludes(prompt_option);
  return prompt_option;
}

void AddGenerationFlags(CLI::App& app, RequestFlags& flags) {
  using Request = v1::GenerateRequest;
  Request& request = flags.fields;
  AddFieldFlag(app, "--max-tokens", request, &Request::set_max_tokens,
               "Maximum number of tokens per output");
  AddFieldFlag(app, "--min-tokens", request, &Request::set_min_tokens,
               "Minimum number of tokens per output");
  app.add_flag_callback(
      "--ignore-eos", [&request] { request.set_ignore_eos(true); },
      "Do not stop at the model's end-of-sequence tokens");
  AddRepeatedFieldFlag(app, "--stop", request.mutable_stop(),
                       "Stop an output at this string; may be repeated");
  AddRepeatedFieldFlag(app, "--stop-token-ids", request.mutable_stop_token_ids(),
                       "Stop an output at any of these token ids: ID,ID,...")
      ->delimiter(',');
  AddRepeatedFieldFlag(app, "--bad-words", request.mutable_bad_words(),
                       "A word or phrase to exclude from the output; may be repeated");
  AddFieldFlag(app, "--priority", request, &Request::set_priority,
               "Scheduling priority from 0 to 1; higher is admitted first");
  app.add_option_function<std::string>(
      "--retention",
      [&request](const std::string& json) {
        ParseJsonFlag("--retention", json, *request.mutable_retention());
      },
      R"(KV block retention priorities, as JSON: {"ranges": [{"token_end": 64, "priority": 90}]})");
  app.add_option("--cache-salt", *request.mutable_cache_salt(),
                 "Share cached prefixes only with requests that have this salt");
  app.add_option("--adapter", *request.mutable_adapter(),
                 "The name of a LoRA adapter of the server");
  AddSamplingFlags(app, *request.mutable_sampling());
  app.add_option("--logit-bias", flags.logit_bias_entries,
                 "Add a bias to these tokens' logits: ID=BIAS,ID=BIAS,...")
      ->allow_extra_args(false)
      ->delimiter(',');
  AddConstraintFlags(app, request);
}

void AddSingleRequestFlags(CLI::App& app, v1::GenerateRequest& request, CLI::Option* json_option) {
  using Request = v1::GenerateRequest;
  AddFieldFlag(app, "-n", request, &Request::set_n, "Number of outputs to generate");
  AddFieldFlag(app, "--logprobs", request, &Request::set_logprobs,
               "Return the log-probabilities of each output token and of this many top tokens")
      ->needs(json_option);
  AddFieldFlag(app, "--prompt-logprobs", request, &Request::set_prompt_logprobs,
               "Like --logprobs, for each prompt token")
      ->needs(json_option);
  app.add_flag_callback(
         "--include-logprob-text", [&request] { request.set_include_logprob_text(true); },
         "Return the text and the bytes of each token that has a log-probability")
      ->needs(json_option);
  app.add_option("--request-id", *request.mutable_request_id(),
                 "Identifies the request in responses, errors and the server's log [generated]");
  // CLI11 counts +1 for each --add-special-tokens and -1 for each --no-add-special-tokens.
  app.add_flag_function(
      "--add-special-tokens,!--no-add-special-tokens",
      [&request](int64_t count) { request.set_add_special_tokens(count > 0); },
      "Whether the tokenizer adds its special tokens to the prompt, as it does by default");
  app.add_flag_function(
      "--add-generation-prompt,!--no-add-generation-prompt",
      [&request](int64_t count) { request.set_add_generation_prompt(count > 0); },
      "Whether the chat template starts an assistant message, as it does by default");
  app.add_flag_callback(
      "--continue-final-message", [&request] { request.set_continue_final_message(true); },
      "Continue the last of --messages instead of starting an assistant message");
}

void AddConversationFlags(CLI::App& app, RequestFlags& flags) {
  AddTextFlags(app, "--system", "The system prompt",
               [&flags](const std::string& text) { flags.system_prompt = text; });
  AddTextFlags(app, "--messages",
               R"(The conversation so far, as JSON: [{"role": "user", "content": "Hi"}])",
               [&flags](const std::string& json) {
                 flags.fields.MergeFrom(ParseRequestArrayFlag("messages", json));
               });
  app.add_option_function<std::string>(
      "--chat-template-kwargs",
      [&flags](const std::string& json) {
        ThrowIfError("--chat-template-kwargs", CheckUtf8("the value", json));
        flags.fields.mutable_chat_template_kwargs()->set_string_value(json);
      },
      R"(Variables for the chat template, as JSON: {"enable_thinking": false})");
}

void AddToolFlags(CLI::App& app, v1::GenerateRequest& request) {
  AddTextFlags(app, "--tools", "The functions that the model may call, as OpenAI's JSON array",
               [&request](const std::string& json) {
                 request.MergeFrom(ParseRequestArrayFlag("tools", json));
               });
  app.add_option_function<std::string>(
      "--tool-choice",
      [&request](const std::string& choice) {
        ThrowIfError("--tool-choice", CheckUtf8("the value", choice));
        if (choice == "auto" || choice == "none" || choice == "required") {
          request.mutable_tool_choice()->set_string_value(choice);
          return;
        }
        auto& fields = *request.mutable_tool_choice()->mutable_struct_value()->mutable_fields();
        fields["type"].set_string_value("function");
        (*fields["function"].mutable_struct_value()->mutable_fields())["name"].set_string_value(
            choice);
      },
      "auto, none, required, or the name of the function that the model must call [auto]");
  app.add_flag_function(
      "--parallel-tool-calls,!--no-parallel-tool-calls",
      [&request](int64_t count) { request.set_parallel_tool_calls(count > 0); },
      "Whether an output may have several tool calls, as it may by default");
}

absl::StatusOr<v1::GenerateRequest> BuildRequest(const RequestFlags& flags) {
  v1::GenerateRequest request = flags.fields;
  RETURN_IF_ERROR(ParseLogitBias(flags.logit_bias_entries, *request.mutable_sampling()));
  RETURN_IF_ERROR(CheckStringFields(request));
  if (flags.system_prompt) {
    auto& messages = *request.mutable_messages();
    v1::ChatMessage& message = *messages.Add();
    message.set_role("system");
    message.set_content(*flags.system_prompt);
    std::rotate(messages.begin(), messages.end() - 1, messages.end());
  }
  return request;
}

}  // namespace caravan
