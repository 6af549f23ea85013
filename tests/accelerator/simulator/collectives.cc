// The simulated device's collectives. They are as strict as NCCL's: ranks must agree on each call's kind, dtype and
// size, and a send outside a group waits for its receiver. Where NCCL would hang, a rank ends with a message.
// Each message is a file in the folder SIMULATOR_MESSAGES.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "numbers.h"

struct C_CCLComm_st {
  size_t id, size, rank;
  std::vector<size_t> sent, received;  // These count the messages to and from each rank.
};

namespace {

using Bytes = std::vector<char>;
constexpr auto kPatience = std::chrono::seconds(120);
size_t calls = 0, broadcast_bytes = 0;

struct Call {
  std::string kind;
  C_DataType type;
  size_t count;
  size_t bytes() const { return count * SizeOf(type); }
  std::string text() const { return kind + " of " + std::to_string(count) + " in dtype " + std::to_string(type); }
};

[[noreturn]] void Fail(const std::string& reason) {
  std::cerr << "simulated device: " << reason << std::endl;
  _exit(70);
}

void WaitUntil(const std::function<bool()>& is_done, const std::string& what) {
  for (auto start = std::chrono::steady_clock::now(); !is_done(); usleep(500)) {
    if (std::chrono::steady_clock::now() - start > kPatience) Fail("deadlock in " + what);
  }
}

std::string PathOf(C_CCLComm group, size_t from, size_t to, size_t number) {
  std::string path = getenv("SIMULATOR_MESSAGES");
  path += "/message";
  for (size_t part : {group->id, from, to, number}) path += "-" + std::to_string(part);
  return path;
}

std::string Post(C_CCLComm group, size_t to, const Call& call, const void* data) {
  std::string path = PathOf(group, group->rank, to, group->sent[to]++);
  (std::ofstream(path + ".draft") << call.text() << '\n').write(static_cast<const char*>(data), call.bytes());
  std::filesystem::rename(path + ".draft", path);
  return path;
}

void Take(C_CCLComm group, size_t from, const Call& call, void* data) {
  std::string path = PathOf(group, from, group->rank, group->received[from]++), theirs;
  WaitUntil([&] { return std::filesystem::exists(path); }, call.text());
  std::ifstream file(path);
  std::getline(file, theirs);
  if (theirs != call.text()) Fail("one rank is in " + call.text() + ", and another in " + theirs);
  file.read(static_cast<char*>(data), call.bytes());
  std::filesystem::remove(path);
}

// Every rank's data, end to end.
Bytes GatherAll(C_CCLComm group, const Call& call, const void* data) {
  ++calls;
  Bytes all(call.bytes() * group->size);
  for (size_t rank = 0; rank < group->size; ++rank) Post(group, rank, call, data);
  for (size_t rank = 0; rank < group->size; ++rank) Take(group, rank, call, all.data() + rank * call.bytes());
  return all;
}

// Writes `count` entries of the reduction, from entry `first` on.
C_Status Reduce(C_CCLComm group, const Call& call, C_CCLReduceOp op, const void* data, void* result, size_t first,
                size_t count) {
  Bytes all = GatherAll(group, call, data);
  for (size_t i = 0; i < count; ++i) {
    double total = Load(all.data(), first + i, call.type);
    for (size_t rank = 1; rank < group->size; ++rank) {
      double value = Load(all.data(), rank * call.count + first + i, call.type);
      total = op == MAX ? std::max(total, value) : op == MIN ? std::min(total, value)
              : op == PRODUCT ? total * value : total + value;
    }
    Store(result, i, call.type, op == AVG ? total / group->size : total);
  }
  return C_SUCCESS;
}

// Between a group's start and its end, sends and receives only wait at the end.
int group_depth = 0;
std::vector<std::function<void()>> receives, deliveries;

C_Status FinishUnlessGrouped() {
  if (group_depth > 0) return C_SUCCESS;
  for (auto* waits : {&receives, &deliveries}) {
    for (auto& wait : *waits) wait();
    waits->clear();
  }
  return C_SUCCESS;
}

C_Status Send(void* data, size_t count, C_DataType type, size_t to, C_CCLComm group, C_Stream) {
  ++calls;
  std::string path = Post(group, to, {"send", type, count}, data);
  deliveries.push_back([=] { WaitUntil([&] { return !std::filesystem::exists(path); }, "a send"); });
  return FinishUnlessGrouped();
}

C_Status Receive(void* data, size_t count, C_DataType type, size_t from, C_CCLComm group, C_Stream) {
  ++calls;
  receives.push_back([=] { Take(group, from, {"send", type, count}, data); });
  return FinishUnlessGrouped();
}

C_Status AllToAll(const void** sent, const size_t* sent_counts, const C_DataType* sent_types, void** received,
                  const size_t* received_counts, const C_DataType* received_types, size_t, size_t size,
                  C_CCLComm group, C_Stream) {
  ++calls;
  for (size_t i = 0; i < size; ++i) Post(group, i, {"all-to-all", sent_types[i], sent_counts[i]}, sent[i]);
  for (size_t i = 0; i < size; ++i) Take(group, i, {"all-to-all", received_types[i], received_counts[i]}, received[i]);
  return C_SUCCESS;
}

}  // namespace

extern "C" size_t collective_calls() { return calls; }
extern "C" size_t bytes_broadcast() { return broadcast_bytes; }

void AddCollectives(C_DeviceInterface* device) {
  device->xccl_get_unique_id_size = [](size_t* size) {
    *size = sizeof(size_t);
    return C_SUCCESS;
  };
  device->xccl_get_unique_id = [](C_CCLRootId* id) {
    static size_t made = 0;
    size_t value = size_t{100000} * getpid() + made++;
    memcpy(id->data, &value, sizeof value);
    return C_SUCCESS;
  };
  device->xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* group) {
    *group = new C_CCLComm_st{0, size, rank, std::vector<size_t>(size), std::vector<size_t>(size)};
    memcpy(&(*group)->id, id->data, sizeof(size_t));
    return C_SUCCESS;
  };
  device->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  device->xccl_all_reduce = [](void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op,
                               C_CCLComm group, C_Stream) {
    return Reduce(group, {"all-reduce", type, count}, op, data, result, 0, count);
  };
  device->xccl_reduce = [](void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op, size_t root,
                           C_CCLComm group, C_Stream) {
    return Reduce(group, {"reduce", type, count}, op, data, result, 0, group->rank == root ? count : 0);
  };
  device->xccl_reduce_scatter = [](void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op,
                                   C_CCLComm group, C_Stream) {
    return Reduce(group, {"reduce-scatter", type, count * group->size}, op, data, result, count * group->rank, count);
  };
  device->xccl_all_gather = [](void* data, void* result, size_t count, C_DataType type, C_CCLComm group, C_Stream) {
    Bytes all = GatherAll(group, {"all-gather", type, count}, data);
    memcpy(result, all.data(), all.size());
    return C_SUCCESS;
  };
  device->xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm group, C_Stream) {
    Call call{"broadcast", type, count};
    broadcast_bytes += call.bytes();
    memcpy(data, GatherAll(group, call, data).data() + root * call.bytes(), call.bytes());
    return C_SUCCESS;
  };
  device->xccl_group_start = [] {
    ++group_depth;
    return C_SUCCESS;
  };
  device->xccl_group_end = [] {
    --group_depth;
    return FinishUnlessGrouped();
  };
  device->xccl_send = Send;
  device->xccl_recv = Receive;
  device->xccl_all_to_all = AllToAll;
}
