// One word of Philox4x32-10, as f32 in [0, 1). Lanes that share a counter share the work once inlined.
DEVICE f32 random_uniform(u64 seed, u64 stream, u64 counter, i64 word) {
  u32 a = u32(counter), b = u32(counter >> 32), c = u32(stream), d = u32(stream >> 32);
  UNROLLED for (u32 step = 0; step < 10; ++step) {
    const u64 first = u64(a) * 0xD2511F53u, second = u64(c) * 0xCD9E8D57u;
    a = u32(second >> 32) ^ b ^ (u32(seed) + step * 0x9E3779B9u);
    b = u32(second);
    c = u32(first >> 32) ^ d ^ (u32(seed >> 32) + step * 0xBB67AE85u);
    d = u32(first);
  }
  return f32((word == 0 ? a : word == 1 ? b : word == 2 ? c : d) >> 8) * (1.f / 16777216);
}
