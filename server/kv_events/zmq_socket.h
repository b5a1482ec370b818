#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/transport/acceptor.h"
#include "zmq.hpp"

namespace caravan {

using ZmqFrames = std::vector<zmq::message_t>;

// A frame that references `bytes` instead of copying them.
zmq::message_t MakeSharedFrame(std::shared_ptr<const std::string> bytes);

// A sequence number is a frame of 8 big-endian bytes.
zmq::message_t MakeSequenceFrame(int64_t sequence_number);
int64_t ParseSequenceFrame(const zmq::message_t& frame);  // Requires 8 bytes.

// A listening ZeroMQ socket whose operations never block. Not thread-safe.
class ZmqSocket {
 public:
  enum class SendResult { kSent, kQueueFull, kDisconnected };

  // `type` is xpub or router. At most `max_queued_messages` wait for each peer, and a TCP peer that
  // accepts no data for `stall_timeout` is disconnected.
  ZmqSocket(zmq::context_t& context, zmq::socket_type type, int max_queued_messages,
            absl::Duration stall_timeout);

  // Returns the bound endpoint. The listener is an Acceptor's, because libzmq would delete any file
  // at the path of an ipc:// endpoint, even the socket of a running server.
  absl::StatusOr<std::string> Listen(const std::string& endpoint);

  // An xpub socket always returns kSent, and drops the message for a peer whose queue is full.
  SendResult SendMessage(ZmqFrames frames);
  // Returns no frames if no message is waiting.
  ZmqFrames ReceiveMessage();

  zmq::pollitem_t GetPollItem() { return {.socket = socket_.handle(), .events = ZMQ_POLLIN}; }

 private:
  Acceptor acceptor_;
  zmq::socket_t socket_;
};

}  // namespace caravan
