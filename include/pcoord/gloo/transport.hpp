// Wraps a Gloo transport, so that a loss ends every wait in it. Gloo alone would keep a rank
// waiting for a message that is half transferred, even after it has closed that connection.
#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/device.h>

#include "interruption.hpp"

namespace pcoord::detail {

class InterruptibleBuffer : public gloo::transport::UnboundBuffer {
 public:
  InterruptibleBuffer(std::unique_ptr<UnboundBuffer> inner,
                      std::shared_ptr<Interruption> interruption)
      : UnboundBuffer(inner->ptr, inner->size),
        inner_(std::move(inner)),
        interruption_(std::move(interruption)),
        subscription_(interruption_->subscribe([buffer = inner_.get()] {
          buffer->abortWaitRecv();
          buffer->abortWaitSend();
        })) {}

  bool waitRecv(int *rank, std::chrono::milliseconds timeout) override {
    bool done = false;
    interruption_->guard([&] { done = inner_->waitRecv(rank, timeout); });
    return done;
  }
  bool waitSend(int *rank, std::chrono::milliseconds timeout) override {
    bool done = false;
    interruption_->guard([&] { done = inner_->waitSend(rank, timeout); });
    return done;
  }
  void abortWaitRecv() override { inner_->abortWaitRecv(); }
  void abortWaitSend() override { inner_->abortWaitSend(); }

  void send(int rank, uint64_t slot, size_t offset, size_t bytes) override {
    interruption_->guard([&] { inner_->send(rank, slot, offset, bytes); });
  }
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes) override {
    interruption_->guard([&] { inner_->recv(rank, slot, offset, bytes); });
  }
  void recv(std::vector<int> ranks, uint64_t slot, size_t offset, size_t bytes) override {
    interruption_->guard([&] { inner_->recv(std::move(ranks), slot, offset, bytes); });
  }

 private:
  std::unique_ptr<UnboundBuffer> inner_;
  std::shared_ptr<Interruption> interruption_;
  Subscription subscription_;
};

class InterruptibleContext : public gloo::transport::Context {
 public:
  using Pair = std::unique_ptr<gloo::transport::Pair>;

  InterruptibleContext(std::shared_ptr<Context> inner, std::shared_ptr<Interruption> interruption)
      : Context(inner->rank, inner->size),
        inner_(std::move(inner)),
        interruption_(std::move(interruption)),
        subscription_(interruption_->subscribe([this] {
          std::lock_guard lock(pairs_mutex_);
          fail_connections(*inner_);
        })) {}

  Pair &getPair(int peer) override { return inner_->getPair(peer); }

  // A pair is either made before the loss, and failed with the others, or not at all.
  Pair &createPair(int peer) override {
    std::lock_guard lock(pairs_mutex_);
    inner_->setTimeout(getTimeout());
    interruption_->guard([&] { inner_->createPair(peer); });
    return inner_->getPair(peer);
  }

  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void *data,
                                                                      size_t bytes) override {
    return std::make_unique<InterruptibleBuffer>(inner_->createUnboundBuffer(data, bytes),
                                                 interruption_);
  }

 private:
  std::mutex pairs_mutex_;
  std::shared_ptr<Context> inner_;
  std::shared_ptr<Interruption> interruption_;
  Subscription subscription_;
};

class InterruptibleDevice : public gloo::transport::Device {
 public:
  InterruptibleDevice(std::shared_ptr<Device> inner, std::shared_ptr<Interruption> interruption)
      : inner_(std::move(inner)), interruption_(std::move(interruption)) {}

  std::string str() const override { return inner_->str(); }
  const std::string &getPCIBusID() const override { return inner_->getPCIBusID(); }
  int getInterfaceSpeed() const override { return inner_->getInterfaceSpeed(); }
  std::shared_ptr<gloo::transport::Context> createContext(int rank, int size) override {
    return std::make_shared<InterruptibleContext>(inner_->createContext(rank, size), interruption_);
  }

 private:
  std::shared_ptr<Device> inner_;
  std::shared_ptr<Interruption> interruption_;
};

}  // namespace pcoord::detail
