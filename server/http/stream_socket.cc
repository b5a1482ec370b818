#include "server/http/stream_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <cerrno>

#include "server/access/pem.h"

namespace caravan {
namespace {

// Without this limit the kernel buffers megabytes for a client that has stopped reading, which
// delays the stall timeout and is charged to no tenant.
constexpr int kMaxUnsentKernelBytes = 32 << 10;

StreamSocket::Result ConvertSystemResult(ssize_t return_value, StreamSocket::Status wait_status) {
  using enum StreamSocket::Status;
  if (return_value > 0) return {kOk, static_cast<size_t>(return_value)};
  if (return_value == 0) return {kClosed};
  if (errno == EAGAIN || errno == EINTR) return {wait_status};
  return {errno == ETIMEDOUT ? kTimedOut : kClosed};
}

}  // namespace

StreamSocket::StreamSocket(int fd, SSL_CTX* tls_context) : fd_(fd) {
  setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMaxUnsentKernelBytes,
             sizeof(kMaxUnsentKernelBytes));
  if (tls_context == nullptr) return;
  SSL* const session = SSL_new(tls_context);
  if (session == nullptr) {
    shutdown(fd, SHUT_RDWR);  // The connection must not continue in plaintext.
    return;
  }
  tls_session_.reset(session, SSL_free);
  SSL_set_fd(session, fd);
  SSL_set_accept_state(session);
  SSL_set_mode(session, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                            SSL_MODE_RELEASE_BUFFERS);
  // Otherwise a stream of records without application data keeps SSL_read from returning.
  SSL_clear_mode(session, SSL_MODE_AUTO_RETRY);
}

StreamSocket::Result StreamSocket::ReadBytes(std::span<char> buffer) {
  if (tls_session_ == nullptr) {
    return ConvertSystemResult(recv(fd_, buffer.data(), buffer.size(), 0), Status::kWaitForRead);
  }
  ERR_clear_error();
  return ConvertTlsResult(
      SSL_read(tls_session_.get(), buffer.data(), static_cast<int>(buffer.size())));
}

StreamSocket::Result StreamSocket::WriteBytes(absl::string_view bytes) {
  if (tls_session_ == nullptr) {
    return ConvertSystemResult(send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL),
                               Status::kWaitForWrite);
  }
  ERR_clear_error();
  return ConvertTlsResult(
      SSL_write(tls_session_.get(), bytes.data(), static_cast<int>(bytes.size())));
}

void StreamSocket::ShutDownOutput() {
  if (tls_session_ != nullptr) SSL_shutdown(tls_session_.get());
  shutdown(fd_, SHUT_WR);
}

ClientCertificates StreamSocket::GetClientCertificates() const {
  const X509* const certificate =
      tls_session_ == nullptr ? nullptr : SSL_get0_peer_certificate(tls_session_.get());
  if (certificate == nullptr) return {};
  ClientCertificates certificates = {.certificate_pem = FormatPemCertificate(*certificate)};
  const STACK_OF(X509)* const chain = SSL_get_peer_cert_chain(tls_session_.get());
  for (int i = 0; i < sk_X509_num(chain); ++i) {
    certificates.intermediates_pem += FormatPemCertificate(*sk_X509_value(chain, i));
  }
  return certificates;
}

StreamSocket::Result StreamSocket::ConvertTlsResult(int return_value) const {
  switch (SSL_get_error(tls_session_.get(), return_value)) {
    case SSL_ERROR_NONE:
      return {Status::kOk, static_cast<size_t>(return_value)};
    case SSL_ERROR_WANT_READ:
      return {Status::kWaitForRead};
    case SSL_ERROR_WANT_WRITE:
      return {Status::kWaitForWrite};
    case SSL_ERROR_SYSCALL:
      return {errno == ETIMEDOUT ? Status::kTimedOut : Status::kClosed};
    default:
      return {Status::kClosed};
  }
}

}  // namespace caravan
