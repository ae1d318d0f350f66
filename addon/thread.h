#pragma once

#include <array>
#include <memory>
#include <thread>

#include <poll.h>
#include <sys/eventfd.h>

#include "support.h"

namespace holdfast {

// A thread that spends its life waiting, and can be stopped at any time.
class Thread {
public:
  explicit Thread(std::function<void(const Thread &)> body)
      : stopped_(check(eventfd(0, EFD_CLOEXEC), "create an eventfd")),
        thread_([this, body = std::move(body)] { body(*this); }) {}
  ~Thread() { stop(); }

  void stop() {
    eventfd_write(stopped_.get(), 1);
    if (thread_.joinable())
      thread_.join();
  }

  // Waits for `fd` to be readable or the time to pass; -1 leaves either out. False means stop.
  [[nodiscard]] bool wait(int fd, int milliseconds) const {
    std::array<pollfd, 2> watched{{{stopped_.get(), POLLIN, 0}, {fd, POLLIN, 0}}};
    while (poll(watched.data(), watched.size(), milliseconds) < 0 && errno == EINTR) {
    }
    return watched[0].revents == 0;
  }

private:
  Descriptor stopped_;
  std::thread thread_;
};

} // namespace holdfast
