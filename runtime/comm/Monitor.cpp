#include "comm/Monitor.h"

#include <iostream>
#include <iterator>
#include <list>
#include <random>
#include <set>

namespace kerf::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

enum Kind : uint8_t {
  /// With the hub's secret and the rank. The hub answers with the same kind.
  Hello,
  /// With the error's code and text. The hub passes it on.
  Failure,
  Goodbye,
  /// The hub sends it to all, and after a while answers with Stalled.
  WhoIsStalled,
  AmWaiting,
  Stalled,
};

constexpr auto kTimeToAnswer = 500ms;

std::string encode(const Error &error) {
  return static_cast<char>(error.code) + std::string(error.what());
}

Error lossOf(int rank) {
  return {ErrorCode::RankFailure,
          cat("rank ", rank, " is gone: it was killed, ran out of memory or lost its network")};
}

} // namespace

class Monitor::Hub {
public:
  /// `own` leads to rank 0's Monitor.
  Hub(ControlSocket own, bool isPublic) : listener(isPublic) {
    std::random_device random;
    secret = cat(std::hex, random(), random(), random(), random());
    invitation = cat(secret, " ", listener.port);
    for (const std::string &address : isPublic ? publicAddresses() : std::vector<std::string>())
      invitation += " " + address;
    peers.push_back({std::move(own), 0});
    thread = std::thread(&Hub::run, this);
  }

  ~Hub() {
    isEnding = true;
    bell.second.say(Goodbye);
    thread.join();
  }

  /// All ranks have called, so the port closes.
  void stopAccepting() {
    isAccepting = false;
    bell.second.say(Hello);
  }

  /// The secret, the port, and the addresses.
  std::string invitation;

private:
  struct Peer {
    ControlSocket line;
    /// -1 until it has given the secret, and after its goodbye.
    int rank = -1;
  };

  void run() {
    for (bool isLast = false; !isLast;) {
      std::vector<int> descriptors{bell.first.descriptor(), listener.socket.get()};
      for (const Peer &peer : peers)
        descriptors.push_back(peer.line.descriptor());
      awaitInput(descriptors, deadline ? 20 : -1);
      std::vector<ControlSocket::Message> rings;
      bell.first.listen(rings);
      isLast = isEnding;
      while (std::optional<ControlSocket> caller = listener.accept())
        peers.push_back({std::move(*caller)});
      peers.remove_if([&](Peer &peer) { return !serve(peer); });
      if (!isAccepting)
        listener.socket = Descriptor();
      if (deadline && Clock::now() > *deadline)
        nameStalled();
    }
    tellAll(Goodbye);
  }

  /// False once the line is of no more use.
  bool serve(Peer &peer) {
    std::vector<ControlSocket::Message> messages;
    bool isOpen = peer.line.listen(messages);
    for (const auto &[kind, text] : messages) {
      if (kind == Goodbye || (peer.rank < 0 && (kind != Hello || !text.starts_with(secret))))
        return false;
      if (kind == Hello) {
        std::istringstream(text.substr(secret.size())) >> peer.rank;
        peer.line.say(Hello);
      } else if (kind == Failure) {
        tellOfFailure(text);
      } else if (kind == AmWaiting) {
        waiting.insert(peer.rank);
      } else if (kind == WhoIsStalled && !deadline) {
        deadline = Clock::now() + kTimeToAnswer;
        waiting.clear();
        tellAll(WhoIsStalled);
      }
    }
    if (!isOpen && peer.rank >= 0)
      tellOfFailure(encode(lossOf(peer.rank)));
    return isOpen && (peer.rank >= 0 || isAccepting);
  }

  void tellAll(Kind kind, const std::string &text = "") const {
    for (const Peer &peer : peers)
      if (peer.rank >= 0)
        peer.line.say(kind, text);
  }

  void tellOfFailure(const std::string &text) {
    if (!std::exchange(hasFailed, true))
      tellAll(Failure, text);
  }

  void nameStalled() {
    std::string ranks;
    for (const Peer &peer : peers)
      if (peer.rank >= 0 && !waiting.contains(peer.rank))
        ranks += cat(peer.rank, " ");
    tellAll(Stalled, ranks);
    deadline.reset();
  }

  Listener listener;
  std::string secret;
  std::list<Peer> peers;
  std::pair<ControlSocket, ControlSocket> bell = ControlSocket::createPair();
  std::atomic<bool> isAccepting = true, isEnding = false;
  bool hasFailed = false;
  std::optional<Clock::time_point> deadline;
  std::set<int> waiting;
  std::thread thread;
};

Monitor::Monitor(ProcessGroup &world) : rank(world.rank), state(world.state) {
  if (rank == 0) {
    auto [near, far] = ControlSocket::createPair();
    line = std::move(near);
    hub = std::make_unique<Hub>(std::move(far), /*isPublic=*/world.localSize < world.size);
  }
  std::string invitation = world.exchange(hub ? hub->invitation : "").front();
  if (rank != 0)
    dial(world, invitation);
  world.barrier();
  if (hub)
    hub->stopAccepting();
  if (line)
    watcher = std::thread(&Monitor::watch, this);
  else
    std::cerr << "kerf: warning: rank " << rank << " cannot reach rank 0 over TCP, so only the "
              << "launcher and the timeout will notice if one of them fails\n";
}

void Monitor::dial(const ProcessGroup &world, const std::string &invitation) {
  std::string secret, port;
  std::istringstream words(invitation);
  words >> secret >> port;
  std::vector<std::string> addresses{std::istream_iterator<std::string>(words), {}};
  if (world.localSize == world.size)
    addresses = {"127.0.0.1", "::1"};
  for (const std::string &address : addresses) {
    line = ControlSocket::dial(address, port);
    if (!line)
      continue;
    line->say(Hello, cat(secret, " ", rank));
    awaitInput({line->descriptor()}, 5000);
    if (std::vector<ControlSocket::Message> answer; line->listen(answer) && !answer.empty())
      return;
  }
  line.reset();
}

Monitor::~Monitor() {
  if (!line)
    return;
  bell.second.say(Goodbye);
  watcher.join();
  line->say(Goodbye);
}

void Monitor::watch() {
  for (std::vector<ControlSocket::Message> rings; rings.empty() && !hubHasLeft;
       bell.first.listen(rings)) {
    awaitInput({bell.first.descriptor(), line->descriptor()}, -1);
    std::vector<ControlSocket::Message> messages;
    bool isOpen = line->listen(messages);
    for (const ControlSocket::Message &message : messages)
      hear(message);
    if (!isOpen && !std::exchange(hubHasLeft, true))
      note(lossOf(0));
  }
}

void Monitor::hear(const ControlSocket::Message &message) {
  const auto &[kind, text] = message;
  hubHasLeft |= kind == Goodbye;
  if (kind == Failure && !text.empty())
    note({static_cast<ErrorCode>(text[0]), text.substr(1)});
  if (kind == WhoIsStalled && state->waits > 0)
    line->say(AmWaiting);
  if (kind == Stalled) {
    std::istringstream ranks(text);
    std::scoped_lock lock(mutex);
    stalled.emplace(std::istream_iterator<int>(ranks), std::istream_iterator<int>());
    changed.notify_all();
  }
}

void Monitor::note(const Error &error) {
  std::scoped_lock lock(mutex);
  failure = failure.value_or(error);
  failed = true;
  changed.notify_all();
}

void Monitor::abandon(const Error &error) {
  if (line && !failed)
    line->say(Failure, encode(error));
  note(error);
}

void Monitor::checkAbandoned() {
  if (!failed)
    return;
  std::scoped_lock lock(mutex);
  throw Error(*failure);
}

std::vector<int> Monitor::findStalled() {
  if (!line)
    return {};
  std::unique_lock lock(mutex);
  stalled.reset();
  line->say(WhoIsStalled);
  changed.wait_for(lock, 4 * kTimeToAnswer, [&] { return stalled || failure; });
  return stalled.value_or(std::vector{0});
}

} // namespace kerf::runtime
