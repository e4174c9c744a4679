// Just enough of CUDA to run a generated kernel on the CPU, with a real thread for each of its own.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <thread>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__
#define __align__(n)
#define __launch_bounds__(...)

struct Index { unsigned x; };
static thread_local Index threadIdx, blockIdx;
static pthread_barrier_t barrier;
static void __syncthreads() { pthread_barrier_wait(&barrier); }
static pthread_barrier_t warp_barriers[32];
static void __syncwarp() { pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]); }

template <class T> static T __shfl_xor_sync(unsigned, T value, int mask) {
  static T held[1024];
  held[threadIdx.x] = value;
  __syncwarp();
  const T other = held[threadIdx.x ^ mask];
  __syncwarp();
  return other;
}

// A fetch may land at any time until it is waited for, so it spoils its place and lands last.
static thread_local std::vector<std::pair<void*, const void*>> fetches;
static void fetch(void* to, const void* from) {
  *static_cast<unsigned*>(to) = ~0u;
  fetches.emplace_back(to, from);
}
static void wait_for_fetches() {
  for (auto [to, from] : fetches) *static_cast<unsigned*>(to) = *static_cast<const unsigned*>(from);
  fetches.clear();
}

alignas(16) unsigned char shared[256 * 1024];

#include KERNEL

template <class... Pointers, size_t... n>
static void call(void (*f)(long long, Pointers...), long long lanes, void** buffers,
                 std::index_sequence<n...>) {
  f(lanes, static_cast<Pointers>(buffers[n])...);
}

template <class... Pointers>
static void call(void (*f)(long long, Pointers...), long long lanes, void** buffers) {
  call(f, lanes, buffers, std::index_sequence_for<Pointers...>{});
}

// Arguments: lanes, blocks, threads, then a file for each buffer, which is read and written back.
int main(int count, char** arguments) {
  const unsigned lanes = atoi(arguments[1]), blocks = atoi(arguments[2]), threads = atoi(arguments[3]);
  std::vector<std::vector<char>> contents;
  std::vector<void*> buffers;
  for (int n = 4; n < count; ++n) {
    FILE* file = fopen(arguments[n], "rb");
    fseek(file, 0, SEEK_END);
    std::vector<char>& bytes = contents.emplace_back(ftell(file));
    rewind(file);
    if (fread(bytes.data(), 1, bytes.size(), file) != bytes.size()) return 1;
    fclose(file);
    buffers.push_back(bytes.data());
  }
  pthread_barrier_init(&barrier, nullptr, threads);
  for (pthread_barrier_t& warp : warp_barriers) pthread_barrier_init(&warp, nullptr, 32);
  for (unsigned block = 0; block < blocks; ++block) {
    memset(shared, 0xff, sizeof shared);  // NaN, so that reading what was never written shows
    std::vector<std::thread> team;
    for (unsigned thread = 0; thread < threads; ++thread)
      team.emplace_back([&, thread] {
        threadIdx.x = thread, blockIdx.x = block;
        call(kernel, lanes, buffers.data());
      });
    for (std::thread& member : team) member.join();
    for (size_t n = SHARED_BYTES; n < sizeof shared; ++n)
      if (shared[n] != 0xff) return fputs("wrote past its shared memory\n", stderr), 1;
  }
  for (int n = 4; n < count; ++n) {
    FILE* file = fopen(arguments[n], "wb");
    fwrite(contents[n - 4].data(), 1, contents[n - 4].size(), file);
    fclose(file);
  }
}
