// The queries of the driver's npu-smi that libraries parse. Each process has cards of its own, so
// these are always idle. What the emulator does not model is NA.
#include <getopt.h>
#include <sched.h>

#include <cstdio>
#include <optional>

#include "runtime/error.h"
#include "runtime/settings.h"

namespace emulator {
namespace {

constexpr const char* kChip = "910B3";
constexpr const char* kUsage =
    "the emulator answers only `npu-smi -v`, `npu-smi info`, `npu-smi info -l|-m|-t topo` and "
    "`npu-smi info -t board|health|memory|usages -i CARD [-c 0]`";

std::string megabytes() { return text(settings.memory >> 20); }

void field(const char* name, const std::string& value) {
  std::printf("\t%-30s : %s\n", name, value.c_str());
}

void rule(char line) {
  const auto part = [&](size_t width) { return std::string(width, line); };
  std::puts(text("+", part(27), "+", part(15), "+", part(52), "+").c_str());
}

void row(const std::string& first, const char* second, const std::string& third) {
  std::printf("| %-26s| %-14s| %-51s|\n", first.c_str(), second, third.c_str());
}

void wideRow(const std::string& content) { std::printf("| %-95s|\n", content.c_str()); }

std::string padded(std::string cell, size_t width) {
  cell.resize(width, ' ');
  return cell;
}

void overview() {
  rule('-');
  wideRow(text("npu-smi ", kDriverVersion, "                   Version: ", kDriverVersion));
  rule('-');
  row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)");
  row("Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)");
  rule('=');
  for (int card = 0; card < settings.cards; ++card) {
    row(padded(text(card), 6) + kChip, "OK", "NA          NA                0    / 0");
    row("0", "NA", "0           0    / 0          0    / " + megabytes());
    rule('=');
  }
  rule('-');
  row("NPU     Chip", "Process id", "Process name             | Process memory(MB)");
  rule('=');
  for (int card = 0; card < settings.cards; ++card) {
    wideRow(text("No running processes found in NPU ", card));
    rule('=');
  }
}

void list() {
  field("Total Count", text(settings.cards));
  for (int card = 0; card < settings.cards; ++card) {
    std::puts("");
    field("NPU ID", text(card));
    field("Chip Count", "1");
  }
}

void mapping() {
  std::printf("\t%-31s%-31s%-31s%s\n", "NPU ID", "Chip ID", "Chip Logic ID", "Chip Name");
  for (int card = 0; card < settings.cards; ++card) {
    std::printf("\t%-31d%-31d%-31dAscend %s\n", card, 0, card, kChip);
  }
}

// The host's CPUs compute for every card.
std::string allowedCpus() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::string ranges;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const int first = cpu;
    while (CPU_ISSET(cpu + 1, &allowed)) ++cpu;
    ranges += text(ranges.empty() ? "" : ",", first, "-", cpu);
  }
  return ranges;
}

void topology() {
  std::printf("%-11s", "");
  for (int card = 0; card < settings.cards; ++card) std::printf("NPU%-8d", card);
  std::puts("CPU Affinity");
  for (int card = 0; card < settings.cards; ++card) {
    std::printf("NPU%-8d", card);
    for (int peer = 0; peer < settings.cards; ++peer) {
      std::printf("%-11s", peer == card ? "X" : "HCCS");
    }
    std::puts(allowedCpus().c_str());
  }
}

void describe(const std::string& type, const std::string& id, bool of_chip) {
  require(type == "board" || type == "health" || type == "memory" || type == "usages", kUnsupported,
          kUsage);
  int card = 0;
  while (card < settings.cards && text(card) != id) ++card;
  require(card < settings.cards, kBadDevice, "there is no card ", id, ": the emulator has ",
          settings.cards);
  field("NPU ID", id);
  of_chip ? field("Chip ID", "0") : field("Chip Count", "1");
  if (type == "board" && of_chip) {
    field("Chip Type", "Ascend");
    field("Chip Name", kChip);
  } else if (type == "board") {
    field("Product Name", "devicehub emulator");
    field("Software Version", kDriverVersion);
  } else if (type == "health") {
    field(of_chip ? "Health Status" : "Health", "OK");
  } else {
    field("DDR Capacity(MB)", "0");
    field("HBM Capacity(MB)", megabytes());
    if (type == "usages") field("HBM Usage Rate(%)", "0"), field("Aicore Usage Rate(%)", "0");
  }
  if (!of_chip && type != "board") field("Chip ID", "0");
}

void answer(int count, char** words) {
  require(settings.problem.empty(), kBadArgument, settings.problem);
  if (count == 2 && words[1] == std::string("-v")) {
    std::printf("npu-smi version: %s\n", kDriverVersion);
    return;
  }
  require(count > 1 && words[1] == std::string("info"), kUnsupported, kUsage);
  require(settings.cards > 0, kBadDevice, "the emulator has no card");
  if (count == 2) return overview();
  if (count == 3 && words[2] == std::string("-l")) return list();
  if (count == 3 && words[2] == std::string("-m")) return mapping();

  std::optional<std::string> type, id, chip;
  opterr = 0;
  for (int option; (option = getopt(count - 1, words + 1, "t:i:c:")) != -1;) {
    require(option != '?', kUnsupported, kUsage);
    (option == 't' ? type : option == 'i' ? id : chip) = optarg;
  }
  require(optind == count - 1, kUnsupported, kUsage);
  if (type == "topo" && !id && !chip) return topology();
  require(type && id, kUnsupported, kUsage);
  require(!chip || chip == "0", kBadDevice, "a card has only chip 0");
  describe(*type, *id, chip.has_value());
}

}  // namespace
}  // namespace emulator

int main(int count, char** words) {
  try {
    emulator::answer(count, words);
  } catch (const emulator::Error& error) {
    std::fprintf(stderr, "npu-smi: %s\n", error.what());
    return 1;
  }
}
