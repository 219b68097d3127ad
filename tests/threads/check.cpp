// Threads that serve, write, lend, free and trim at once. ThreadSanitizer watches our code; torch's
// libraries are not instrumented, so the writes to a weight's elements, which are meant to race,
// are left to them.

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <cstdio>
#include <random>
#include <thread>

#include "runtime/memory.h"
#include "runtime/weight_cache.h"

namespace {

using namespace intel_ext;

std::atomic<int> failures = 0;

void expect(bool holds, const char* promise) {
  if (!holds && failures++ == 0) std::printf("broken: %s\n", promise);
}

// Runs `background` over and over on three threads, until `work` has ended.
template <class Background, class Work>
void beside(const Background& background, const Work& work) {
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 3; ++seed) {
    threads.emplace_back([&, seed](std::stop_token stop) {
      for (std::minstd_rand random(seed + 1); !stop.stop_requested();) background(random);
    });
  }
  work();
}

at::Tensor packed(const at::Tensor& weight) {
  return prepared_weight(weight, {Form::Kind::panels, at::kFloat}, true,
                         [&] { return weight.clone(); });
}

bool is_all(const at::Tensor& tensor, float value) { return tensor.eq(value).all().item<bool>(); }

void check_weight_cache() {
  const at::Tensor weight = at::full({1 << 14}, 0.f);
  const auto serve = [&](std::minstd_rand& random) {
    packed(weight);
    kept_bytes(weight);
    if (random() % 16 == 0) expect(is_all(packed(at::full({64}, 1.f)), 1), "a new weight's copy");
  };
  packed(weight);
  beside(serve, [&] {
    for (int value = 1; value < 2000; ++value) {
      (value % 2 ? weight : weight.variable_data()).fill_(value);
      expect(is_all(packed(weight), value), "a write takes effect");
      if (value % 7 == 0) note_loan(weight.tensor_data());
      if (value % 11 == 0) drop_kept_copies(weight);
    }
  });
  // If a server was the first to read it after the last write, the weight has yet to settle.
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  packed(weight);
  expect(!can_be_watched(weight) || kept_bytes(weight) > 0, "a copy is kept in the end");
}

void check_pool() {
  pool_stock_results([] { return PoolUse::inference; });
  std::mutex mutex;
  at::Tensor handed_on;  // to be freed by another thread
  const auto compute = [&](std::minstd_rand& random) {
    const int64_t count = 8192 + random() % 500'000;
    const int value = random() % 1000;
    at::Tensor result = value % 2 ? empty_result({count}, at::kInt) : at::empty({count}, at::kInt);
    int* data = result.mutable_data_ptr<int>();
    for (int64_t i = 0; i < count; i += 1024) data[i] = value;
    std::this_thread::yield();
    for (int64_t i = 0; i < count; i += 1024) expect(data[i] == value, "a result is its own");
    const std::lock_guard lock(mutex);
    std::swap(result, handed_on);
  };
  beside(compute, [] {
    for (int round = 0; round < 1000; ++round) {
      const PoolLease lease;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
}

}  // namespace

int main() {
  at::set_num_threads(1);
  check_weight_cache();
  check_pool();
  if (failures == 0) std::puts("ok");
  return failures != 0;
}
