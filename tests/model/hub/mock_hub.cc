#include "tests/model/hub/mock_hub.h"

#include <httplib.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <functional>
#include <thread>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/sha256.h"

namespace caravan {
namespace {

bool IsLfsFile(const std::string& name) { return name.ends_with(".safetensors"); }

void SendError(int status_code, const std::string& error_code, httplib::Response& response) {
  response.status = status_code;
  if (!error_code.empty()) response.set_header("X-Error-Code", error_code);
  response.set_content("An error page", "text/plain");
}

// The parts of /REPO/resolve/REVISION/FILE or of /api/models/REPO/revision/REVISION.
struct HubRoute {
  std::string repo_id;
  std::string action;
  std::string revision;
  std::string file_name;
};

// Splits before decoding, because a revision may contain an escaped slash.
HubRoute ParseRoute(const std::string& request_target) {
  std::vector<std::string> segments = absl::StrSplit(request_target, '/', absl::SkipEmpty());
  for (std::string& segment : segments) segment = httplib::detail::decode_url(segment, false);
  if (segments.at(0) == "api") segments.erase(segments.begin(), segments.begin() + 2);
  return {segments.at(0) + "/" + segments.at(1), segments.at(2), segments.at(3),
          absl::StrJoin(segments.begin() + 4, segments.end(), "/")};
}

const MockHub::FileMap* FindCommitFiles(const MockHub::Options& options,
                                        const std::string& commit) {
  if (commit == options.commit) return &options.files;
  return options.other_commits.contains(commit) ? &options.other_commits.at(commit) : nullptr;
}

std::string FormatModelInfo(const MockHub::FileMap& files) {
  const auto format_sibling = [](std::string* output, const auto& file) {
    absl::StrAppend(output, R"({"rfilename": ")", file.first, R"("})");
  };
  return absl::StrCat(R"({"siblings": [)", absl::StrJoin(files, ",", format_sibling), "]}");
}

}  // namespace

class MockHub::Server {
 public:
  Server(const std::string& pattern, const httplib::Server::Handler& handler) {
    server_.Get(pattern, handler);
    server_.set_tcp_nodelay(true);
    url_ = absl::StrCat("http://127.0.0.1:", server_.bind_to_any_port("127.0.0.1"));
    thread_ = std::thread([this] { server_.listen_after_bind(); });
    // stop() has no effect until the server is running.
    while (!server_.is_running()) std::this_thread::yield();
  }

  ~Server() {
    server_.stop();
    thread_.join();
  }

  const std::string& url() const { return url_; }

 private:
  httplib::Server server_;
  std::string url_;
  std::thread thread_;
};

MockHub::MockHub()
    : storage_server_(std::make_unique<Server>(
          "/([^/]+)/(.+)", std::bind_front(&MockHub::HandleStorageRequest, this))),
      hub_server_(
          std::make_unique<Server>("/.+", std::bind_front(&MockHub::HandleHubRequest, this))) {}

MockHub::~MockHub() { stopping_.Notify(); }

std::string MockHub::endpoint() const { return hub_server_->url(); }

MockHub::Options& MockHub::options() {
  const std::scoped_lock lock(mutex_);
  return options_;
}

std::vector<MockHub::Request> MockHub::TakeRequests() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(requests_, {});
}

std::string MockHub::ComputeEtag(const std::string& name, const std::string& contents) {
  if (IsLfsFile(name)) return ComputeSha256Hex(contents);
  const std::string git_object = absl::StrCat("blob ", contents.size()) + '\0' + contents;
  std::array<unsigned char, SHA_DIGEST_LENGTH> object_id;
  SHA1(reinterpret_cast<const unsigned char*>(git_object.data()), git_object.size(),
       object_id.data());
  return absl::BytesToHexString(std::string(object_id.begin(), object_id.end()));
}

MockHub::Options MockHub::RecordRequest(const httplib::Request& request, bool is_storage_request) {
  const std::scoped_lock lock(mutex_);
  requests_.push_back({is_storage_request, request.method, request.path,
                       request.get_header_value("Range"),
                       request.get_header_value("Authorization")});
  return options_;
}

bool MockHub::InjectFault(const httplib::Request& request, httplib::Response& response) {
  const std::scoped_lock lock(mutex_);
  std::optional<Fault>& fault = options_.fault;
  if (!fault || fault->num_remaining_responses == 0 || !request.path.ends_with(fault->file_name) ||
      (!fault->method.empty() && request.method != fault->method)) {
    return false;
  }
  --fault->num_remaining_responses;
  response.status = fault->status_code;
  for (const auto& [name, value] : fault->headers) response.set_header(name, value);
  response.set_content(fault->body, "application/octet-stream");
  return true;
}

void MockHub::HandleHubRequest(const httplib::Request& request, httplib::Response& response) {
  const Options config = RecordRequest(request, /*is_storage_request=*/false);
  if (InjectFault(request, response)) return;
  const auto [repo_id, action, revision, name] = ParseRoute(request.target);
  if (repo_id != kRepoId) return SendError(401, "RepoNotFound", response);
  if (!config.required_token.empty() &&
      request.get_header_value("Authorization") != "Bearer " + config.required_token) {
    return SendError(401, "GatedRepo", response);
  }
  std::map<std::string, std::string> refs = config.other_refs;
  refs["main"] = config.commit;
  const std::string commit = refs.contains(revision) ? refs.at(revision) : revision;
  const FileMap* files = FindCommitFiles(config, commit);
  if (files == nullptr) return SendError(404, config.is_mirror ? "" : "RevisionNotFound", response);
  if (action == "revision" && !config.is_mirror) {
    return response.set_content(FormatModelInfo(*files), "application/json");
  }
  if (!files->contains(name)) {
    return SendError(404, config.is_mirror ? "" : "EntryNotFound", response);
  }

  const std::string& contents = files->at(name);
  const std::string etag = '"' + config.etag.value_or(ComputeEtag(name, contents)) + '"';
  response.set_header("X-Repo-Commit", commit);
  if (config.is_mirror || action == "resolve-cache") {
    response.set_header("ETag", "W/" + etag);
    response.set_content(contents, "application/octet-stream");
  } else if (IsLfsFile(name)) {
    response.set_header("X-Linked-Etag", etag);
    if (config.sends_linked_size)
      response.set_header("X-Linked-Size", absl::StrCat(contents.size()));
    response.set_redirect(absl::StrCat(storage_server_->url(), "/", commit, "/", name), 302);
  } else {
    response.set_redirect(absl::StrCat("/", kRepoId, "/resolve-cache/", commit, "/", name), 307);
  }
}

void MockHub::HandleStorageRequest(const httplib::Request& request, httplib::Response& response) {
  const Options config = RecordRequest(request, /*is_storage_request=*/true);
  if (request.method != "GET") return SendError(403, "", response);  // As for a signed URL.
  if (config.never_responds) return stopping_.WaitForNotification();
  // cpp-httplib applies the Range header automatically, and has no option to disable that.
  if (config.ignores_ranges) const_cast<httplib::Request&>(request).ranges.clear();
  const std::string body = FindCommitFiles(config, request.matches[1])->at(request.matches[2]);
  response.set_content_provider(
      body.size(), "application/octet-stream",
      [config, body](int64_t offset, int64_t length, httplib::DataSink& sink) {
        const int64_t num_bytes =
            std::min({length, config.max_bytes_per_connection.value_or(length),
                      config.disconnect_offset.value_or(body.size()) - offset});
        if (num_bytes > 0) sink.write(body.data() + offset, num_bytes);
        return num_bytes == length;
      });
}

}  // namespace caravan
