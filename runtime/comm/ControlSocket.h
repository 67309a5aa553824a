// Short messages over TCP, between the threads that watch over MPI processes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace kerf::runtime {

class Descriptor {
public:
  explicit Descriptor(int number = -1) : number(number) {}
  Descriptor(Descriptor &&other) noexcept : number(std::exchange(other.number, -1)) {}
  Descriptor &operator=(Descriptor &&other) noexcept {
    std::swap(number, other.number);
    return *this;
  }
  ~Descriptor();

  int get() const { return number; }
  explicit operator bool() const { return number >= 0; }

private:
  int number;
};

class ControlSocket {
public:
  struct Message {
    uint8_t kind;
    std::string text;
  };

  /// The connection breaks within 8 s of the other host's last sign of life.
  explicit ControlSocket(Descriptor connected);
  /// Nothing if there is no answer within a second.
  static std::optional<ControlSocket> dial(const std::string &address, const std::string &port);
  static std::pair<ControlSocket, ControlSocket> createPair();

  int descriptor() const { return socket.get(); }
  /// It never blocks, and a broken connection shows in `listen`.
  void say(uint8_t kind, std::string_view text = "") const;
  /// Appends the messages that have arrived. False once the connection has ended.
  bool listen(std::vector<Message> &messages);

private:
  Descriptor socket;
  std::string unread;
};

struct Listener {
  /// On a port that the system picks. Unless `isPublic`, only this host can reach it.
  explicit Listener(bool isPublic);
  std::optional<ControlSocket> accept() const;

  Descriptor socket;
  std::string port;
};

/// This host's addresses, but for loopback and link-local ones.
std::vector<std::string> publicAddresses();

/// Waits until one of `descriptors` can be read, or for `milliseconds` unless that is negative.
void awaitInput(const std::vector<int> &descriptors, int milliseconds);

} // namespace kerf::runtime
