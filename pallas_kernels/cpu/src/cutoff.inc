// The least logit that min-p, top-k and top-p keep. A histogram finds the narrow band of logits in
// which the cut falls, and only that band is sorted.

// Bands are the leading bits of a logit's distance below the largest: 128 for each power of two.
constexpr uint32_t kBandShift = 16, kFirstBand = (127 - 8) << 7, kBands = 16 << 7;

INLINE uint32_t band_of(float distance) {
  const uint32_t bits = (load<uint32_t>(&distance) & 0x7fffffff) >> kBandShift;
  return std::min(std::max(bits, kFirstBand) - kFirstBand, kBands - 1);
}

// Copies the logits that reach `floor`, which no NaN does. `to` may be `from`.
INLINE int64_t keep_from(float floor, const float* from, int64_t count, float* to) {
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float logit = from[i];
    to[kept] = logit;
    kept += logit >= floor;
  }
  return kept;
}

// The highest logit at which the weights from the top down make up `share` of their total.
// Null weights count as 1 each.
float highest_floor(const float* logits, const float* weights, int64_t count, float top,
                    double share) {
  double bands[kBands] = {}, total = 0;
  for (int64_t i = 0; i < count; ++i) bands[band_of(top - logits[i])] += weights ? weights[i] : 1;
  for (const double weight : bands) total += weight;
  double missing = share * total;
  uint32_t band = 0;
  while (band < kBands - 1 && bands[band] < missing) missing -= bands[band++];

  std::vector<std::pair<float, float>> members;
  for (int64_t i = 0; i < count; ++i) {
    if (band_of(top - logits[i]) == band) members.push_back({logits[i], weights ? weights[i] : 1});
  }
  std::sort(members.rbegin(), members.rend());
  for (const auto& [logit, weight] : members) {
    if ((missing -= weight) <= 0) return logit;
  }
  return members.empty() ? -kInfinity : members.back().first;
}

float row_cutoff(const float* row, int64_t vocab, float min_p, int64_t top_k, float top_p) {
  if (min_p <= 0 && top_k <= 0 && top_p >= 1) return -kInfinity;
  Floats tops = splat(-kInfinity);
  int64_t i = 0;
  for (; i + kLanes <= vocab; i += kLanes) {
    const Floats logits = load<Floats>(row + i);
    tops = logits > tops ? logits : tops;
  }
  float top = max_lanes(tops);
  for (; i < vocab; ++i) top = std::max(top, row[i]);
  if (!std::isfinite(top)) return -kInfinity;

  thread_local std::vector<char> memory[2];
  float* kept = grow<float>(memory[0], vocab + kLanes);
  float floor = std::max(top + std::log(min_p), std::numeric_limits<float>::lowest());
  int64_t count = keep_from(floor, row, vocab, kept);
  if (top_k > 0 && top_k < count) {
    floor = highest_floor(kept, nullptr, count, top, (top_k - 0.5) / count);
    count = keep_from(floor, kept, count, kept);
  }
  if (top_p >= 1) return floor;
  float* weights = grow<float>(memory[1], count + kLanes);
  for (i = 0; i < count; i += kLanes) {
    store(weights + i, exp_nonpositive(load<Floats>(kept + i) - top));
  }
  return std::max(floor, highest_floor(kept, weights, count, top, top_p));
}

void cutoff(const CutoffArgs& args) {
  parallel_for(args.rows, [&](int64_t row) {
    args.floors[row] = row_cutoff(args.logits + row * args.vocab, args.vocab, args.min_p[row],
                                  args.top_k[row], args.top_p[row]);
  });
}
