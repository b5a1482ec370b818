#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/json_node.h"
#include "cli/bench/curl_event_loop.h"
#include "cli/bench/sse_parser.h"
#include "cli/bench/transport.h"
#include "curl/curl.h"

namespace caravan {
namespace {

constexpr long kHttpOk = 200;
constexpr size_t kMaxBodyPrefixBytes = 400;

std::string GetApiRootUrl(absl::string_view url) {
  for (const absl::string_view suffix : {"/", "/completions", "/v1"}) {
    absl::ConsumeSuffix(&url, suffix);
  }
  return absl::StrCat(url, "/v1");
}

std::string BuildRequestBody(const BenchmarkRequest& request, const std::string& model) {
  Json body = {
      {"prompt", request.prompt.empty() ? Json(request.prompt_token_ids) : Json(request.prompt)},
      {"max_tokens", request.max_tokens},
      {"temperature", 0},
      {"ignore_eos", true},
      {"stream", true},
      {"stream_options", {{"include_usage", true}, {"continuous_usage_stats", true}}},
  };
  if (!model.empty()) body["model"] = model;
  if (!request.adapter.empty()) body["model"] = request.adapter;
  return body.dump();
}

struct HttpStreamCall {
  RequestTrace& trace;
  BenchmarkTransport::EventCounts& event_counts;
  std::string request_body;
  CompletionSseParser parser{trace};
  std::string response_body_prefix;  // Included in the message of an HTTP error.
  std::array<char, CURL_ERROR_SIZE> error_buffer{};
};

// The CURLOPT_WRITEFUNCTION callback.
size_t OnResponseData(char* data, size_t /*item_size*/, size_t num_bytes, void* user_data) {
  HttpStreamCall& call = *static_cast<HttpStreamCall*>(user_data);
  const absl::string_view bytes(data, num_bytes);
  absl::StrAppend(&call.response_body_prefix,
                  bytes.substr(0, kMaxBodyPrefixBytes - call.response_body_prefix.size()));
  call.event_counts.num_received_tokens += call.parser.ParseBytes(bytes);
  return num_bytes;
}

// A CURLOPT_WRITEFUNCTION callback for a std::string. Returning 0 ends the transfer.
size_t AppendModelListData(char* data, size_t /*item_size*/, size_t num_bytes, void* user_data) {
  constexpr size_t kMaxBodyBytes = 1 << 20;
  std::string& body = *static_cast<std::string*>(user_data);
  body.append(data, num_bytes);
  return body.size() <= kMaxBodyBytes ? num_bytes : 0;
}

absl::Status GetTransferStatus(CURL* handle, CURLcode result, const HttpStreamCall& call) {
  if (result != CURLE_OK) {
    return absl::UnavailableError(call.error_buffer[0] != '\0' ? call.error_buffer.data()
                                                               : curl_easy_strerror(result));
  }
  long http_status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &http_status);
  if (http_status == kHttpOk) return call.parser.GetFinalStatus();
  return absl::UnknownError(absl::StrCat("HTTP ", http_status, " ",
                                         absl::StripAsciiWhitespace(call.response_body_prefix)));
}

class OpenAiTransport final : public BenchmarkTransport {
 public:
  OpenAiTransport(const std::string& api_root_url, std::string model, const std::string& api_key,
                  absl::Duration request_timeout)
      : completions_url_(api_root_url + "/completions"),
        model_(std::move(model)),
        request_timeout_(request_timeout) {
    headers_ = curl_slist_append(headers_, "Content-Type: application/json");
    // Otherwise libcurl waits for "100 Continue" before it sends a long prompt.
    headers_ = curl_slist_append(headers_, "Expect:");
    if (!api_key.empty()) {
      headers_ = curl_slist_append(headers_, ("Authorization: Bearer " + api_key).c_str());
    }
    vocab_size_ = FetchVocabSize(api_root_url + "/models");
  }
  OpenAiTransport(const OpenAiTransport&) = delete;
  OpenAiTransport& operator=(const OpenAiTransport&) = delete;

  ~OpenAiTransport() override { curl_slist_free_all(headers_); }

  std::optional<int> vocab_size() const override { return vocab_size_; }

  void StartRequest(const BenchmarkRequest& request, RequestTrace& trace) override {
    CURL* handle = CreateHandle(completions_url_, request_timeout_);
    HttpStreamCall& call = calls_
                               .emplace(handle, HttpStreamCall{trace, event_counts_,
                                                               BuildRequestBody(request, model_)})
                               .first->second;
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, call.request_body.c_str());
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, OnResponseData);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, &call);
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, call.error_buffer.data());
    curl_multi_add_handle(event_loop_.multi_handle(), handle);
  }

  EventCounts WaitForEvents() override {
    event_loop_.RunIteration();
    int num_queued_messages = 0;
    while (const CURLMsg* message =
               curl_multi_info_read(event_loop_.multi_handle(), &num_queued_messages)) {
      CURL* handle = message->easy_handle;
      const auto node = calls_.extract(handle);
      const HttpStreamCall& call = node.mapped();
      call.trace.status = GetTransferStatus(handle, message->data.result, call);
      curl_multi_remove_handle(event_loop_.multi_handle(), handle);
      curl_easy_cleanup(handle);
      ++event_counts_.num_finished_requests;
    }
    return std::exchange(event_counts_, {});
  }

 private:
  CURL* CreateHandle(const std::string& url, absl::Duration timeout) const {
    CURL* handle = curl_easy_init();
    curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
    // A proxy's latency would be attributed to the server.
    curl_easy_setopt(handle, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS,
                     static_cast<long>(timeout / absl::Milliseconds(1)));
    // Otherwise libcurl changes the action of SIGPIPE twice for each event.
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    return handle;
  }

  // Caravan's list of models has the vocabulary size. Returns nullopt for any other response.
  std::optional<int> FetchVocabSize(const std::string& models_url) const {
    CURL* handle = CreateHandle(models_url, std::min(request_timeout_, absl::Seconds(10)));
    std::string body;
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, AppendModelListData);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, &body);
    curl_easy_perform(handle);
    curl_easy_cleanup(handle);
    const Json response = ParseJson(body).value_or(Json());
    const Json& models = GetMemberOrNull(response, "data");
    if (!models.is_array() || models.empty()) return std::nullopt;
    const absl::StatusOr<int> vocab_size =
        JsonNode(models[0])["vocab_size"].GetInt(1, std::numeric_limits<int>::max());
    return vocab_size.ok() ? std::optional(*vocab_size) : std::nullopt;
  }

  CurlEventLoop event_loop_;
  const std::string completions_url_;
  const std::string model_;
  const absl::Duration request_timeout_;
  std::optional<int> vocab_size_;
  curl_slist* headers_ = nullptr;
  std::map<CURL*, HttpStreamCall> calls_;
  EventCounts event_counts_;
};

}  // namespace

std::unique_ptr<BenchmarkTransport> CreateOpenAiTransport(const std::string& url,
                                                          const std::string& model,
                                                          const std::string& api_key,
                                                          absl::Duration request_timeout) {
  return std::make_unique<OpenAiTransport>(GetApiRootUrl(url), model, api_key, request_timeout);
}

}  // namespace caravan
