#pragma once

#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "httplib.h"
#include "tests/cli/request_recorder.h"

namespace caravan {

// An OpenAI-compatible server on a loopback port. The test supplies the /v1/completions handler.
// A recorded request is its body, with any Authorization header as the member "authorization".
class MockOpenAiServer : public RequestRecorder<Json> {
 public:
  using Handler = std::function<void(const Json& request, httplib::Response&)>;

  // Sends max_tokens events of one token each, and does not report cached tokens.
  static void SendAllTokens(const Json& request, httplib::Response& response) {
    const int num_tokens = request["max_tokens"];
    std::string body;
    for (int i = 0; i < num_tokens; ++i) body += "data: {\"choices\":[{\"text\":\"x\"}]}\n\n";
    absl::StrAppend(&body, R"(data: {"choices":[{"text":"","finish_reason":"length"}],)",
                    R"("usage":{"completion_tokens":)", num_tokens, "}}\n\ndata: [DONE]\n\n");
    response.set_content(body, "text/event-stream");
  }

  explicit MockOpenAiServer(Handler handler = SendAllTokens) {
    server_.set_keep_alive_max_count(1);
    server_.Post("/v1/completions",
                 [this, handler = std::move(handler)](const httplib::Request& request,
                                                      httplib::Response& response) {
                   Json body = Json::parse(request.body);
                   if (request.has_header("Authorization")) {
                     body["authorization"] = request.get_header_value("Authorization");
                   }
                   RecordRequest(body);
                   handler(body, response);
                 });
    port_ = server_.bind_to_any_port("127.0.0.1");
    thread_ = std::jthread([this] { server_.listen_after_bind(); });
    // stop() has no effect until the server is running.
    while (!server_.is_running()) std::this_thread::yield();
  }
  ~MockOpenAiServer() { server_.stop(); }

  std::string address() const { return absl::StrCat("http://127.0.0.1:", port_); }

 private:
  httplib::Server server_;
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace caravan
