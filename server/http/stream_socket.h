#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace caravan {

struct ClientCertificates {
  std::string certificate_pem;
  std::string intermediates_pem;
};

// Non-blocking I/O on a TCP connection, with or without TLS. Unlike Asio's TLS stream, which has
// 68 KiB of buffers, it allocates none while the connection is idle.
class StreamSocket {
 public:
  enum class Status { kOk, kWaitForRead, kWaitForWrite, kClosed, kTimedOut };

  struct Result {
    Status status;
    size_t num_bytes = 0;  // Positive if `status` is kOk.
  };

  // Does not own `fd`. With a `tls_context`, the first reads perform the handshake.
  StreamSocket(int fd, SSL_CTX* tls_context);

  // The size of the largest TLS record. A read into a buffer of this size leaves no data in
  // OpenSSL, so the descriptor is readable whenever more data is available.
  static constexpr size_t kReadBufferBytes = 16 << 10;

  Result ReadBytes(std::span<char> buffer);
  // After a kWaitFor status, the next call must pass the same bytes.
  Result WriteBytes(absl::string_view bytes);

  // Signals the end of the output to the peer.
  void ShutDownOutput();

  // Empty without TLS, or if the client has no certificate.
  ClientCertificates GetClientCertificates() const;

 private:
  Result ConvertTlsResult(int return_value) const;

  const int fd_;
  std::shared_ptr<SSL> tls_session_;  // Null without TLS.
};

}  // namespace caravan
