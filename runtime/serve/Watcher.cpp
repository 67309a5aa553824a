#include "serve/Watcher.h"

#include "support/Error.h"

#include <algorithm>
#include <sys/eventfd.h>
#include <system_error>
#include <unistd.h>

namespace kerf::runtime {

Watcher::Watcher() : descriptor(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor < 0)
    fail(ErrorCode::Unavailable,
         "cannot create a watcher: ", std::generic_category().message(errno));
}

Watcher::~Watcher() { ::close(descriptor); }

void Watcher::post(uint64_t tag) {
  std::scoped_lock lock(mutex);
  if (tags.empty())
    ::eventfd_write(descriptor, 1);
  tags.push_back(tag);
}

size_t Watcher::take(std::span<uint64_t> to) {
  std::scoped_lock lock(mutex);
  int64_t count = std::min(std::ssize(to), std::ssize(tags));
  std::copy_n(tags.begin(), count, to.begin());
  tags.erase(tags.begin(), tags.begin() + count);
  if (eventfd_t posts = 0; tags.empty())
    ::eventfd_read(descriptor, &posts);
  return count;
}

} // namespace kerf::runtime
