// Gated DeltaNet: the convolution, and the delta rule in chunks, on states in place.

constexpr int64_t kChunk = 32;

// out[rows][width] = keep * base + left times right[depth][width]. `base` may be `out`, or null.
struct Product {
  const float* left;
  int64_t row_step, depth_step;  // Of `left`, which may so be transposed.
  const float* right;
  int64_t depth, width;  // The width is a multiple of 32.
  float keep;
  const float* base;
  float* out;
};

template <int Rows>
INLINE void multiply_block(const Product& p, int64_t row) {
  for (int64_t column = 0; column < p.width; column += 2 * kLanes) {
    const auto at = [&](int r, int v) { return (row + r) * p.width + column + v * kLanes; };
    Floats sums[Rows][2];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) {
        sums[r][v] = p.base ? load<Floats>(p.base + at(r, v)) * p.keep : Floats{};
      }
    }
    for (int64_t d = 0; d < p.depth; ++d) {
      const float* right = p.right + d * p.width + column;
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats left = splat(p.left[(row + r) * p.row_step + d * p.depth_step]);
        UNROLL for (int v = 0; v < 2; ++v) sums[r][v] += left * load<Floats>(right + v * kLanes);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) store(p.out + at(r, v), sums[r][v]);
    }
  }
}

void multiply(const Product product, int64_t rows) {
  constexpr int kRows = kLanes == 16 ? 8 : 4;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) multiply_block<kRows>(product, row);
  for (; row + 2 <= rows; row += 2) multiply_block<2>(product, row);
  if (row < rows) multiply_block<1>(product, row);
}

// One key head, with its value heads, of one sequence.
class DeltaHead {
 public:
  DeltaHead(const DeltaNetArgs& args, int64_t seq, int64_t head)
      : args(args), head(head), begin(args.query_starts[seq]), end(args.query_starts[seq + 1]) {
    thread_local std::vector<char> memory[6];
    history = grow<float>(memory[0], (args.conv_width - 1) * args.channels);
    features = grow<float>(memory[1], kChunk * args.channels);
    keys_and_queries = grow<float>(memory[2], 2 * kChunk * args.key_dim);
    transposed_keys = grow<float>(memory[3], kChunk * args.key_dim);
    reads = grow<float>(memory[4], 2 * kChunk * args.padded_dim);
    unsaved = grow<float>(memory[5], args.group * state_size());
  }

  void run() {
    const int32_t source = args.sources[begin];
    const int64_t history_size = (args.conv_width - 1) * args.channels;
    const float* from = source < 0 ? nullptr : states_of(source);
    std::fill_n(history, history_size, 0.0f);
    if (from) std::copy_n(history_of(source), history_size, history);

    for (int64_t token = begin; token < end;) {
      int64_t stop = token;  // The next token after which the state is stored, if there is one.
      while (stop + 1 < end && args.targets[stop] < 0) ++stop;
      const int32_t target = args.targets[stop++];
      float* to = target < 0 ? unsaved : states_of(target);
      for (; token < stop; from = to) {
        const int64_t count = std::min(kChunk, stop - token);
        convolve(token, count);
        for (int64_t i = 0; i < args.group; ++i) {
          advance(token, count, i, from ? from + i * state_size() : nullptr, to + i * state_size());
        }
        token += count;
      }
      for (int64_t i = 0; target >= 0 && i < args.conv_width - 1; ++i) {
        std::copy_n(input(stop - args.conv_width + 1 + i), args.channels,
                    history_of(target) + i * args.channels);
      }
    }
  }

 private:
  int64_t state_size() const { return args.key_dim * args.padded_dim; }
  float* states_of(int64_t page) const {
    return args.states + (page * args.key_heads + head) * args.group * state_size();
  }
  float* history_of(int64_t page) const {
    return args.histories + (page * args.key_heads + head) * (args.conv_width - 1) * args.channels;
  }
  // The convolution's input. Tokens before the sequence's first are in its history.
  const float* input(int64_t token) const {
    if (token < begin) return history + (args.conv_width - 1 - begin + token) * args.channels;
    return args.mixed + (token * args.key_heads + head) * args.channels;
  }

  // Makes a chunk's features, its unit keys and scaled queries, and their products with the keys.
  void convolve(int64_t first, int64_t count) {
    const int64_t dim = args.key_dim;
    for (int64_t t = 0; t < count; ++t) {
      float* own = features + t * args.channels;
      std::fill_n(own, args.channels, 0.0f);
      for (int64_t tap = 0; tap < args.conv_width; ++tap) {
        const float* x = input(first + t + tap + 1 - args.conv_width);
        const float* weights = args.conv + (tap * args.key_heads + head) * args.channels;
        for (int64_t c = 0; c < args.channels; c += kLanes) {
          store(own + c, load<Floats>(own + c) + load<Floats>(x + c) * load<Floats>(weights + c));
        }
      }
      for (int64_t c = 0; c < args.channels; c += kLanes) {  // SiLU.
        const Floats x = load<Floats>(own + c), e = exp_nonpositive(x < 0.0f ? x : -x);
        store(own + c, (x < 0.0f ? x * e : x) / (1.0f + e));
      }
      normalize(own + dim, 1, keys_and_queries + t * dim);
      normalize(own, 1 / std::sqrt(static_cast<float>(dim)), keys_and_queries + (count + t) * dim);
      for (int64_t d = 0; d < dim; ++d) transposed_keys[d * kChunk + t] = keys_and_queries[t * dim + d];
    }
    multiply({keys_and_queries, dim, 1, transposed_keys, dim, kChunk, 0, nullptr, dots}, 2 * count);
  }

  void normalize(const float* x, float length, float* out) const {
    Floats squares{};
    float total = 1e-6f;
    int64_t d = 0;
    for (; d + kLanes <= args.key_dim; d += kLanes) squares += load<Floats>(x + d) * load<Floats>(x + d);
    for (; d < args.key_dim; ++d) total += x[d] * x[d];
    const float factor = length / std::sqrt(total + sum_lanes(squares));
    for (d = 0; d < args.key_dim; ++d) out[d] = x[d] * factor;
  }

  // Takes value head `number` through a chunk. A state `from` of null is zero, and may be `to`.
  void advance(int64_t first, int64_t count, int64_t number, const float* from, float* to) {
    const int64_t dim = args.key_dim, width = args.padded_dim;
    // What the keys, and then the queries, read from the state at the chunk's start.
    multiply({keys_and_queries, dim, 1, from, from ? dim : 0, width, 0, nullptr, reads}, 2 * count);
    float *updates = reads, *outputs = reads + count * width;
    float decays[kChunk], total_decay = 1;  // Since each token, and since the chunk's start.
    float mix[kChunk * kChunk] = {}, corrections[kChunk];
    const int64_t heads = args.key_heads * args.group, first_index = first * heads + head * args.group + number;
    for (int64_t t = 0; t < count; ++t) {
      const float decay = std::exp(args.log_decay[first_index + t * heads]);
      const float beta = args.beta[first_index + t * heads];
      for (int64_t s = 0; s < t; ++s) decays[s] *= decay;
      decays[t] = 1, total_decay *= decay;
      for (int64_t s = 0; s <= t; ++s) {
        corrections[s] = -beta * decays[s] * dots[t * kChunk + s];
        mix[t * kChunk + s] = decays[s] * dots[(count + t) * kChunk + s];
      }
      // Forward substitution: an update also corrects for the earlier ones of its chunk.
      const float* value = features + t * args.channels + 2 * dim + number * args.value_dim;
      float *update = updates + t * width, *output = outputs + t * width;
      for (int64_t d = 0; d < args.value_dim; ++d) {
        update[d] = beta * (value[d] - total_decay * update[d]);
        output[d] *= total_decay;
      }
      multiply({corrections, 0, 1, updates, t, width, 1, update, update}, 1);
    }
    multiply({mix, kChunk, 1, updates, count, width, 1, outputs, outputs}, count);
    for (int64_t t = 0; t < count; ++t) {
      float* out = args.out + (first_index + t * heads) * args.value_dim;
      std::copy_n(outputs + t * width, args.value_dim, out);
      for (int64_t d = 0; d < width; ++d) updates[t * width + d] *= decays[t];
    }
    multiply({keys_and_queries, 1, dim, updates, count, width, total_decay, from, to}, dim);
  }

  const DeltaNetArgs& args;
  const int64_t head, begin, end;
  float* history;           // [conv_width - 1][channels]
  float* features;          // [tokens][channels]
  float* keys_and_queries;  // [2 * tokens][key_dim]
  float* transposed_keys;   // [key_dim][kChunk]
  float* reads;             // [2 * tokens][padded_dim]
  float* unsaved;           // [group][key_dim][padded_dim]: the states among drafts
  float dots[2 * kChunk * kChunk];
};

void delta_net(const DeltaNetArgs& args) {
  parallel_for(args.seqs * args.key_heads, [&](int64_t task) {
    DeltaHead(args, task / args.key_heads, task % args.key_heads).run();
  });
}
