// Ragged paged attention: stores the new keys and values, then reads the pages in place.

constexpr int64_t kQueryRows = 48;

// The running softmax of one query row.
struct Softmax {
  Floats sums;  // Each lane has its own positions' part of the sum.
  float top;
};

// Turns `width` raw scores, of which [begin, end) are visible, into weights relative to the row's
// new maximum. Returns the factor by which the earlier blocks shrink.
INLINE float update_softmax(const AttentionArgs& args, float* scores, int width, int begin, int end,
                            Softmax& state) {
  const float scale = args.scale, cap = args.soft_cap;
  const bool all_visible = begin <= 0 && end >= width;
  Floats tops = splat(state.top);
  for (int i = 0; i < width; i += kLanes) {
    Floats score = load<Floats>(scores + i) * scale;
    if (cap > 0) score = cap * tanh_lanes(score / cap);
    if (!all_visible) {
      const Ints column = lane_numbers() + i;
      score = ((column >= begin) & (column < end)) ? score : splat(-kInfinity);
    }
    tops = score > tops ? score : tops;
    store(scores + i, score);
  }
  const float top = max_lanes(tops);
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats weight = exp_nonpositive(load<Floats>(scores + i) - top);
    sums += weight;
    store(scores + i, weight);
  }
  const Floats shrink = exp_nonpositive(splat(state.top - top));
  state = {state.sums * shrink + sums, top};
  return shrink[0];
}

// Attends for `tokens` consecutive tokens and the query heads of one KV head: a row for each pair.
template <typename Head>
void attend_tile(const Head& paged, int64_t first_token, int64_t tokens) {
  using Left = typename Head::Left;
  const AttentionArgs& args = paged.args;
  const int64_t rows = tokens * args.group, dim = args.padded_dim;
  const auto offset_of = [&](int64_t row) {
    const int64_t token = first_token + row / args.group;
    return ((token * args.kv_heads + paged.head) * args.group + row % args.group) * args.head_dim;
  };

  thread_local std::vector<char> memory[5];
  Left* queries = grow<Left>(memory[0], rows * dim);
  float* sums = grow<float>(memory[1], rows * dim);
  float* scores = grow<float>(memory[2], rows * kKvBlock);
  Softmax* softmax = grow<Softmax>(memory[3], rows);
  constexpr bool kNarrows = !std::is_same_v<Left, float>;
  Left* weights =
      kNarrows ? grow<Left>(memory[4], rows * kKvBlock) : reinterpret_cast<Left*>(scores);
  std::memset(queries, 0, rows * dim * sizeof(Left));
  std::memset(sums, 0, rows * dim * sizeof(float));
  for (int64_t row = 0; row < rows; ++row) {
    narrow_all(args.queries + offset_of(row), args.head_dim, queries + row * dim);
    softmax[row] = {Floats{}, std::numeric_limits<float>::lowest()};
  }

  const int64_t first_position =
      args.causal ? paged.position_of(first_token) : args.kv_lens[paged.seq] - 1;
  const int64_t end = first_position + (args.causal ? tokens : 1);
  int64_t start = std::max<int64_t>(0, first_position + 1 - args.window) / kPanel * kPanel;
  while (start < end) {
    const int64_t stop = std::min(end, (start / kKvBlock + 1) * kKvBlock);
    const int width = round_up(stop - start, kPanel);
    paged.score_keys(queries, rows, start, stop, scores);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t visible_end = (args.causal ? first_position + row / args.group + 1 : end) - start;
      const int64_t visible_begin = std::max<int64_t>(0, visible_end - args.window);
      float* row_scores = scores + row * kKvBlock;
      const float shrink =
          update_softmax(args, row_scores, width, visible_begin, visible_end, softmax[row]);
      paged.scale_weights(row_scores, start, stop);
      if (kNarrows) narrow_all(row_scores, width, weights + row * kKvBlock);
      for (float* sum = sums + row * dim; sum < sums + (row + 1) * dim; sum += kLanes) {
        store(sum, load<Floats>(sum) * shrink);
      }
    }
    paged.add_values(weights, rows, start, stop, sums);
    start = stop;
  }

  for (int64_t row = 0; row < rows; ++row) {
    float* out = args.out + offset_of(row);
    const float inverse = 1 / sum_lanes(softmax[row].sums);
    for (int64_t d = 0; d < args.head_dim; ++d) out[d] = sums[row * dim + d] * inverse;
  }
}

template <typename Head>
void store_and_attend(const AttentionArgs& args) {
  parallel_for(args.keys ? args.seqs * args.kv_heads : 0, [&](int64_t task) {
    const Head paged{{args, task / args.kv_heads, task % args.kv_heads}};
    const int32_t* starts = args.query_starts + paged.seq;
    for (int64_t token = starts[0]; token < starts[1]; ++token) {
      const int64_t source = (token * args.kv_heads + paged.head) * args.head_dim;
      paged.store_token(paged.position_of(token), args.keys + source, args.values + source);
    }
  });

  struct Tile {
    int64_t seq, head, first_token, tokens;
  };
  std::vector<Tile> tiles;
  const int64_t tile_tokens = std::max<int64_t>(1, kQueryRows / args.group);
  for (int64_t seq = 0; seq < args.seqs; ++seq) {
    const int64_t end = args.query_starts[seq + 1];
    // Head by head, so that consecutive tiles find the same keys in the cache.
    for (int64_t head = 0; head < args.kv_heads; ++head) {
      for (int64_t token = args.query_starts[seq]; token < end; token += tile_tokens) {
        tiles.push_back({seq, head, token, std::min(tile_tokens, end - token)});
      }
    }
  }
  parallel_for(tiles.size(), [&](int64_t task) {
    const Tile& tile = tiles[task];
    attend_tile(Head{{args, tile.seq, tile.head}}, tile.first_token, tile.tokens);
  });
}

template <typename Element>
void attention(const AttentionArgs& args) {
  if (args.codes == Codes::kNone) return store_and_attend<PlainHead<Element>>(args);
  store_and_attend<CodedHead<Element>>(args);
}
