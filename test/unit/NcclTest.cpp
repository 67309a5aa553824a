// How the CUDA back end ends its communicators after a failure. The emulation ends the process
// where NCCL would hang.
#include "comm/ThreadGroup.h"
#include "hal/Plugins.h"

#include <gtest/gtest.h>

#include <thread>

namespace kerf::runtime {
namespace {

using namespace std::chrono_literals;

class NcclTest : public testing::Test {
protected:
  struct Gpu {
    ProcessGroup &group;
    std::unique_ptr<Device> device;
    std::byte *memory = device->allocate(8);

    void allReduce(Communicator &ranks) const {
      ranks.allReduce(memory, memory + 4, 1, DType::F32);
    }
    void beginStep() const { device->upload(memory, "1234", 4); }
  };

  NcclTest() { ::setenv("KERF_CUDA_BACKEND", KERF_EMULATED_BACKEND, 1); }
  ~NcclTest() override { ::unsetenv("KERF_EMULATED_FAULT"); }

  /// Returns once both have destroyed their devices.
  static void onTwoRanks(const std::function<void(Gpu &)> &body) {
    std::vector<std::unique_ptr<ProcessGroup>> processGroups =
        createThreadGroups(2, /*spins=*/false);
    auto run = [&](ProcessGroup &group) {
      Gpu gpu{group, loadCudaPlugin().createDevice(group, {})};
      body(gpu);
    };
    std::jthread second(run, std::ref(*processGroups[1]));
    run(*processGroups[0]);
  }
};

TEST_F(NcclTest, ARankThatIsStillQueueingLearnsOfAnAbortThatWaitsForItsGraphs) {
  onTwoRanks([](Gpu &gpu) {
    Communicator &ranks = gpu.device->connect(gpu.group, /*relays=*/false);
    gpu.device->capture([&] { gpu.allReduce(ranks); });
    gpu.group.state->timeout = 0.05;
    gpu.beginStep();
    std::this_thread::sleep_for(1s);
    EXPECT_THROW(gpu.allReduce(ranks), Error);
  });
}

TEST_F(NcclTest, ClosingEndsAKernelThatSitsBehindAnotherCommunicators) {
  ::setenv("KERF_EMULATED_FAULT", "stall:1", 1);
  std::atomic<int> closed = 0;
  onTwoRanks([&](Gpu &gpu) {
    Communicator &first = gpu.device->connect(gpu.group, /*relays=*/false);
    Communicator &second = gpu.device->connect(gpu.group, /*relays=*/false);
    gpu.beginStep();
    gpu.allReduce(second);
    gpu.allReduce(first);
    gpu.device.reset();
    ++closed;
  });
  EXPECT_EQ(closed, 2);
}

} // namespace
} // namespace kerf::runtime
