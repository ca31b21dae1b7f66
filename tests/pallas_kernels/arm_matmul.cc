// Runs one product for test_emulated_arm.py. The operands come in, and the result goes out, raw.
#include <cstdio>
#include <string>

#include "kernels.h"

using namespace jax_engine;

int main(int, char** words) {
  const auto number = [&](int place) { return std::stol(words[place]); };
  const int64_t rows = number(2), depth = number(3), columns = number(4);
  std::vector<float> table(16), x(rows * depth), weight(number(5)), out(rows * columns);
  for (auto* each : {&table, &x, &weight}) {
    if (std::fread(each->data(), 4, each->size(), stdin) != each->size()) return 1;
  }
  const Coding coding{Codes(number(6)), Zeros(number(7)), number(8), table.data(), Scales(number(9))};
  const std::string kernel = words[1];
  if (!has_neon_dot()) return 2;
  start_threads(2);
  const Kernels& floats = kernel == "float32" ? kBaseline.float32 : kBaseline.bfloat16;
  (kernel == "neon_dot" ? kNeonDot : floats.matmul)(
      {x.data(), weight.data(), out.data(), rows, depth, columns, coding});
  std::fwrite(out.data(), 4, out.size(), stdout);
}
