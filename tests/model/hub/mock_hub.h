#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"

namespace httplib {
struct Request;
struct Response;
}  // namespace httplib

namespace caravan {

// A loopback Hugging Face hub with one repository. Like the real hub, it redirects a request
// for a safetensors file to a separate storage server, and any other request to a relative URL.
class MockHub {
 public:
  static constexpr char kRepoId[] = "owner/model";

  using FileMap = std::map<std::string, std::string>;  // From name to contents.

  // Replaces the responses to matching requests. An empty `method` or `file_name` matches any.
  struct Fault {
    std::string method;
    std::string file_name;
    int status_code = 503;
    std::map<std::string, std::string> headers;
    std::string body = "An error page";
    int num_remaining_responses = std::numeric_limits<int>::max();
  };

  struct Options {
    std::string commit = std::string(40, 'a');  // The head of the main branch.
    FileMap files;                              // The files of `commit`.
    std::map<std::string, FileMap> other_commits;
    std::map<std::string, std::string> other_refs;  // From name to commit.
    std::string required_token;                     // If set, the model is gated.
    std::optional<std::string> etag;                // Overrides the ETag of every file.
    bool is_mirror = false;  // A mirror has no redirects, no API and no X-Error-Code on a 404.
    bool sends_linked_size = true;
    std::optional<Fault> fault;

    // Fault injection for the storage server.
    std::optional<int64_t> disconnect_offset;  // The connection closes at this file offset.
    std::optional<int64_t> max_bytes_per_connection;
    bool never_responds = false;
    bool ignores_ranges = false;
  };

  struct Request {
    bool is_storage_request;
    std::string method;
    std::string path;
    std::string range;
    std::string authorization;
  };

  MockHub();
  ~MockHub();

  std::string endpoint() const;

  // Modify the options only while no request is in flight.
  Options& options();

  // Returns the requests received since the previous call.
  std::vector<Request> TakeRequests();

  static std::string ComputeEtag(const std::string& name, const std::string& contents);

 private:
  class Server;

  Options RecordRequest(const httplib::Request& request, bool is_storage_request);

  // Returns true if the fault matches `request`, in which case `response` is set.
  bool InjectFault(const httplib::Request& request, httplib::Response& response);

  void HandleHubRequest(const httplib::Request& request, httplib::Response& response);
  void HandleStorageRequest(const httplib::Request& request, httplib::Response& response);

  std::mutex mutex_;
  Options options_;
  std::vector<Request> requests_;
  absl::Notification stopping_;
  std::unique_ptr<Server> storage_server_;
  std::unique_ptr<Server> hub_server_;
};

}  // namespace caravan
