#include "comm/ControlSocket.h"

#include "support/Error.h"

#include <array>
#include <ifaddrs.h>
#include <memory>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

namespace kerf::runtime {
namespace {

constexpr int kFlags = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
/// A message is its kind, two bytes of length, and its text.
constexpr size_t kHeaderBytes = 3, kMaxText = 4096;

using AddressInfo = std::unique_ptr<addrinfo, void (*)(addrinfo *)>;

AddressInfo parseAddress(const std::string &address, const std::string &port) {
  addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo *found = nullptr;
  int status = ::getaddrinfo(address.c_str(), port.c_str(), &hints, &found);
  return {status == 0 ? found : nullptr, ::freeaddrinfo};
}

void setOption(const Descriptor &socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof(value));
}

} // namespace

Descriptor::~Descriptor() {
  if (number >= 0)
    ::close(number);
}

ControlSocket::ControlSocket(Descriptor connected) : socket(std::move(connected)) {
  setOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  setOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, 2);
  setOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  setOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 7000);
  setOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
}

std::optional<ControlSocket> ControlSocket::dial(const std::string &address,
                                                 const std::string &port) {
  AddressInfo to = parseAddress(address, port);
  Descriptor socket(to ? ::socket(to->ai_family, kFlags, 0) : -1);
  if (!socket ||
      (::connect(socket.get(), to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS))
    return std::nullopt;
  pollfd connected{socket.get(), POLLOUT, 0};
  if (::poll(&connected, 1, 1000) != 1 || connected.revents != POLLOUT)
    return std::nullopt;
  return ControlSocket(std::move(socket));
}

std::pair<ControlSocket, ControlSocket> ControlSocket::createPair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, kFlags, 0, ends.data()) != 0)
    fail(ErrorCode::Unavailable, "cannot open a socket: ", std::generic_category().message(errno));
  return {ControlSocket(Descriptor(ends[0])), ControlSocket(Descriptor(ends[1]))};
}

void ControlSocket::say(uint8_t kind, std::string_view text) const {
  text = text.substr(0, kMaxText);
  std::string bytes{static_cast<char>(kind), static_cast<char>(text.size() >> 8),
                    static_cast<char>(text.size())};
  bytes += text;
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

bool ControlSocket::listen(std::vector<Message> &messages) {
  std::array<char, 4 * kMaxText> buffer{};
  ssize_t got = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
  if (got <= 0)
    return got < 0 && (errno == EAGAIN || errno == EINTR);
  unread.append(buffer.data(), got);
  while (unread.size() >= kHeaderBytes) {
    size_t length = static_cast<uint8_t>(unread[1]) << 8 | static_cast<uint8_t>(unread[2]);
    if (unread.size() < kHeaderBytes + length)
      break;
    messages.push_back({static_cast<uint8_t>(unread[0]), unread.substr(kHeaderBytes, length)});
    unread.erase(0, kHeaderBytes + length);
  }
  return true;
}

Listener::Listener(bool isPublic) {
  for (const char *address : {isPublic ? "::" : "127.0.0.1", isPublic ? "0.0.0.0" : "::1"}) {
    AddressInfo own = parseAddress(address, "0");
    socket = Descriptor(own ? ::socket(own->ai_family, kFlags, 0) : -1);
    setOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    std::array<char, NI_MAXSERV> number{};
    if (socket && ::bind(socket.get(), own->ai_addr, own->ai_addrlen) == 0 &&
        ::listen(socket.get(), SOMAXCONN) == 0 &&
        ::getsockname(socket.get(), own->ai_addr, &own->ai_addrlen) == 0 &&
        ::getnameinfo(own->ai_addr, own->ai_addrlen, nullptr, 0, number.data(), number.size(),
                      NI_NUMERICSERV) == 0) {
      port = number.data();
      return;
    }
  }
  socket = Descriptor();
}

std::optional<ControlSocket> Listener::accept() const {
  Descriptor caller(::accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  return caller ? std::optional(ControlSocket(std::move(caller))) : std::nullopt;
}

std::vector<std::string> publicAddresses() {
  ifaddrs *all = nullptr;
  ::getifaddrs(&all);
  std::unique_ptr<ifaddrs, void (*)(ifaddrs *)> owner(all, ::freeifaddrs);
  std::vector<std::string> addresses;
  for (ifaddrs *each = all; each; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (each->ifa_addr && (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
        ::getnameinfo(each->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0,
                      NI_NUMERICHOST) == 0 &&
        std::string_view(text.data()).find('%') == std::string_view::npos)
      addresses.emplace_back(text.data());
  }
  return addresses;
}

void awaitInput(const std::vector<int> &descriptors, int milliseconds) {
  std::vector<pollfd> watched;
  watched.reserve(descriptors.size());
  for (int descriptor : descriptors)
    watched.push_back({descriptor, POLLIN, 0});
  ::poll(watched.data(), watched.size(), milliseconds);
}

} // namespace kerf::runtime
