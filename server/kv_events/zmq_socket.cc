#include "server/kv_events/zmq_socket.h"

#include <fcntl.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <iterator>
#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"
#include "server/access/address.h"
#include "zmq_addon.hpp"

namespace caravan {
namespace {

using SharedBytes = std::shared_ptr<const std::string>;

// A peer sends only subscriptions, which hold a topic, and requests of 8 bytes.
constexpr int64_t kMaxReceivedFrameBytes = 8192;
constexpr int kMaxReceivedMessages = 16;
// The time for which closing the socket waits for its last messages to be sent.
constexpr int kLingerMilliseconds = 100;

}  // namespace

zmq::message_t MakeSharedFrame(SharedBytes bytes) {
  auto* const reference = new SharedBytes(std::move(bytes));
  const auto release = [](void* /*data*/, void* hint) { delete static_cast<SharedBytes*>(hint); };
  return {const_cast<char*>((*reference)->data()), (*reference)->size(), release, reference};
}

zmq::message_t MakeSequenceFrame(int64_t sequence_number) {
  static_assert(std::endian::native == std::endian::little);
  const int64_t big_endian = std::byteswap(sequence_number);
  return {&big_endian, sizeof(big_endian)};
}

int64_t ParseSequenceFrame(const zmq::message_t& frame) {
  int64_t big_endian = 0;
  std::memcpy(&big_endian, frame.data(), sizeof(big_endian));
  return std::byteswap(big_endian);
}

ZmqSocket::ZmqSocket(zmq::context_t& context, zmq::socket_type type, int max_queued_messages,
                     absl::Duration stall_timeout)
    : socket_(context, type) {
  socket_.set(zmq::sockopt::sndhwm, max_queued_messages);
  socket_.set(zmq::sockopt::rcvhwm, kMaxReceivedMessages);
  socket_.set(zmq::sockopt::maxmsgsize, kMaxReceivedFrameBytes);
  socket_.set(zmq::sockopt::linger, kLingerMilliseconds);
  socket_.set(zmq::sockopt::tcp_keepalive, 1);
  socket_.set(zmq::sockopt::tcp_maxrt, static_cast<int>(absl::ToInt64Milliseconds(stall_timeout)));
  if (type == zmq::socket_type::router) {
    socket_.set(zmq::sockopt::router_mandatory, true);
  } else {
    socket_.set(zmq::sockopt::xpub_verbose, true);  // Reports every new subscriber.
  }
}

absl::StatusOr<std::string> ZmqSocket::Listen(const std::string& endpoint) {
  ASSIGN_OR_RETURN(const std::string address, ConvertZmqEndpoint(endpoint));
  ASSIGN_OR_RETURN(const std::string bound_address, acceptor_.Listen(address));
  const int fd = fcntl(acceptor_.listener_fd(), F_DUPFD_CLOEXEC, 0);  // libzmq closes it.
  if (fd < 0 || fcntl(fd, F_SETFL, O_NONBLOCK) != 0) {
    return MakeListenError(endpoint, std::strerror(errno));
  }
  std::string bound_endpoint =
      absl::StartsWith(endpoint, "ipc://") ? endpoint : "tcp://" + bound_address;
  socket_.set(zmq::sockopt::use_fd, fd);
  socket_.bind(bound_endpoint);
  return bound_endpoint;
}

ZmqSocket::SendResult ZmqSocket::SendMessage(ZmqFrames frames) {
  try {
    // libzmq accepts either all of a message's frames or none.
    return zmq::send_multipart(socket_, frames, zmq::send_flags::dontwait) ? SendResult::kSent
                                                                           : SendResult::kQueueFull;
  } catch (const zmq::error_t& error) {
    if (error.num() == EHOSTUNREACH) return SendResult::kDisconnected;
    throw;
  }
}

ZmqFrames ZmqSocket::ReceiveMessage() {
  ZmqFrames frames;
  if (!zmq::recv_multipart(socket_, std::back_inserter(frames), zmq::recv_flags::dontwait)) {
    return {};
  }
  return frames;
}

}  // namespace caravan
