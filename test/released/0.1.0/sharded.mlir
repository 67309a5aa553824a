module attributes {kerf.version = 2 : i64} {
  func.func @main(%arg0: tensor<?xi32>, %arg1: tensor<?xi32>) -> tensor<?x23xf32> attributes {kerf.blocks = [#kerf.block<embedding, vocabulary, axes = [<units = 23, unit_size = 1>] deals = [<dim 0: [0:12], [12:23]>]>, #kerf.block<attention, column_row, axes = [<units = 3, unit_size = 4, heads = 3>, <units = 1, unit_size = 4, kv_heads = 1, leader = 0>] deals = [<dim 0: [0:2], [2:3]>, <dim 0: [0:1], [0:1]>]>, #kerf.block<mlp, column_row, axes = [<units = 10, unit_size = 1>] deals = [<dim 0: [0:5], [5:10]>]>, #kerf.block<attention, column_row, axes = [<units = 3, unit_size = 4, heads = 3>, <units = 1, unit_size = 4, kv_heads = 1, leader = 0>] deals = [<dim 0: [0:1], [1:3]>, <dim 0: [0:1], [0:1]>]>, #kerf.block<mlp, column_row, axes = [<units = 10, unit_size = 1>] deals = [<dim 0: [0:5], [5:10]>]>, #kerf.block<linear, simple, axes = [<units = 23, unit_size = 1>] deals = [<dim 0: [0:12], [12:23]>] because "its output features leave the function through 'func.return'">], kerf.context_length = 512 : i64, kerf.eos_tokens = array<i32: 2>} {
    %0 = kerf.weight "model.embed_tokens.weight" {aliases = ["embed_tokens.weight", "lm_head.weight"]} : tensor<23x12xf32>
    %1 = kerf.embedding %0[%arg0] : (tensor<23x12xf32>, tensor<?xi32>) -> tensor<?x12xf32>
    %2 = kerf.weight "model.layers.0.input_layernorm.weight" {aliases = ["layers.0.input_layernorm.weight"]} : tensor<12xf32>
    %3 = kerf.rms_norm %1, %2 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %4 = kerf.weight "model.layers.0.self_attn.q_proj.weight" {aliases = ["layers.0.self_attn.q_proj.weight"]} : tensor<12x12xf32>
    %5 = kerf.weight "model.layers.0.self_attn.q_proj.bias" {aliases = ["layers.0.self_attn.q_proj.bias"]} : tensor<12xf32>
    %6 = kerf.linear %3, %4, %5 : (tensor<?x12xf32>, tensor<12x12xf32>, tensor<12xf32>) -> tensor<?x12xf32>
    %7 = kerf.weight "model.layers.0.self_attn.k_proj.weight" {aliases = ["layers.0.self_attn.k_proj.weight"]} : tensor<4x12xf32>
    %8 = kerf.weight "model.layers.0.self_attn.k_proj.bias" {aliases = ["layers.0.self_attn.k_proj.bias"]} : tensor<4xf32>
    %9 = kerf.linear %3, %7, %8 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %10 = kerf.weight "model.layers.0.self_attn.v_proj.weight" {aliases = ["layers.0.self_attn.v_proj.weight"]} : tensor<4x12xf32>
    %11 = kerf.weight "model.layers.0.self_attn.v_proj.bias" {aliases = ["layers.0.self_attn.v_proj.bias"]} : tensor<4xf32>
    %12 = kerf.linear %3, %10, %11 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %13 = kerf.reshape %6 : tensor<?x12xf32> -> tensor<?x3x4xf32>
    %14 = kerf.rotary %13 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x3x4xf32>, tensor<?xi32>
    %15 = kerf.reshape %9 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %16 = kerf.rotary %15 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %17 = kerf.reshape %12 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %18 = kerf.attention %14, %16, %17 causal %arg1 {scale = 5.000000e-01 : f32} : tensor<?x3x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
    %19 = kerf.reshape %18 : tensor<?x3x4xf32> -> tensor<?x12xf32>
    %20 = kerf.weight "model.layers.0.self_attn.o_proj.weight" {aliases = ["layers.0.self_attn.o_proj.weight"]} : tensor<12x12xf32>
    %21 = kerf.weight "model.layers.0.self_attn.o_proj.bias" {aliases = ["layers.0.self_attn.o_proj.bias"]} : tensor<12xf32>
    %22 = kerf.linear %19, %20, %21 : (tensor<?x12xf32>, tensor<12x12xf32>, tensor<12xf32>) -> tensor<?x12xf32>
    %23 = kerf.add %1, %22 : tensor<?x12xf32>
    %24 = kerf.weight "model.layers.0.post_attention_layernorm.weight" {aliases = ["layers.0.post_attention_layernorm.weight"]} : tensor<12xf32>
    %25 = kerf.rms_norm %23, %24 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %26 = kerf.weight "model.layers.0.mlp.gate_proj.weight" {aliases = ["layers.0.mlp.gate_proj.weight"]} : tensor<10x12xf32>
    %27 = kerf.linear %25, %26 : (tensor<?x12xf32>, tensor<10x12xf32>) -> tensor<?x10xf32>
    %28 = kerf.weight "model.layers.0.mlp.up_proj.weight" {aliases = ["layers.0.mlp.up_proj.weight"]} : tensor<10x12xf32>
    %29 = kerf.linear %25, %28 : (tensor<?x12xf32>, tensor<10x12xf32>) -> tensor<?x10xf32>
    %30 = kerf.activation silu %27 : tensor<?x10xf32>
    %31 = kerf.mul %30, %29 : tensor<?x10xf32>
    %32 = kerf.weight "model.layers.0.mlp.down_proj.weight" {aliases = ["layers.0.mlp.down_proj.weight"]} : tensor<12x10xf32>
    %33 = kerf.linear %31, %32 : (tensor<?x10xf32>, tensor<12x10xf32>) -> tensor<?x12xf32>
    %34 = kerf.add %23, %33 : tensor<?x12xf32>
    %35 = kerf.weight "model.layers.1.input_layernorm.weight" {aliases = ["layers.1.input_layernorm.weight"]} : tensor<12xf32>
    %36 = kerf.rms_norm %34, %35 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %37 = kerf.weight "model.layers.1.self_attn.q_proj.weight" {aliases = ["layers.1.self_attn.q_proj.weight"]} : tensor<12x12xf32>
    %38 = kerf.weight "model.layers.1.self_attn.q_proj.bias" {aliases = ["layers.1.self_attn.q_proj.bias"]} : tensor<12xf32>
    %39 = kerf.linear %36, %37, %38 : (tensor<?x12xf32>, tensor<12x12xf32>, tensor<12xf32>) -> tensor<?x12xf32>
    %40 = kerf.weight "model.layers.1.self_attn.k_proj.weight" {aliases = ["layers.1.self_attn.k_proj.weight"]} : tensor<4x12xf32>
    %41 = kerf.weight "model.layers.1.self_attn.k_proj.bias" {aliases = ["layers.1.self_attn.k_proj.bias"]} : tensor<4xf32>
    %42 = kerf.linear %36, %40, %41 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %43 = kerf.weight "model.layers.1.self_attn.v_proj.weight" {aliases = ["layers.1.self_attn.v_proj.weight"]} : tensor<4x12xf32>
    %44 = kerf.weight "model.layers.1.self_attn.v_proj.bias" {aliases = ["layers.1.self_attn.v_proj.bias"]} : tensor<4xf32>
    %45 = kerf.linear %36, %43, %44 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %46 = kerf.reshape %39 : tensor<?x12xf32> -> tensor<?x3x4xf32>
    %47 = kerf.rotary %46 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x3x4xf32>, tensor<?xi32>
    %48 = kerf.reshape %42 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %49 = kerf.rotary %48 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %50 = kerf.reshape %45 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %51 = kerf.attention %47, %49, %50 causal %arg1 {scale = 5.000000e-01 : f32} : tensor<?x3x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
    %52 = kerf.reshape %51 : tensor<?x3x4xf32> -> tensor<?x12xf32>
    %53 = kerf.weight "model.layers.1.self_attn.o_proj.weight" {aliases = ["layers.1.self_attn.o_proj.weight"]} : tensor<12x12xf32>
    %54 = kerf.weight "model.layers.1.self_attn.o_proj.bias" {aliases = ["layers.1.self_attn.o_proj.bias"]} : tensor<12xf32>
    %55 = kerf.linear %52, %53, %54 : (tensor<?x12xf32>, tensor<12x12xf32>, tensor<12xf32>) -> tensor<?x12xf32>
    %56 = kerf.add %34, %55 : tensor<?x12xf32>
    %57 = kerf.weight "model.layers.1.post_attention_layernorm.weight" {aliases = ["layers.1.post_attention_layernorm.weight"]} : tensor<12xf32>
    %58 = kerf.rms_norm %56, %57 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %59 = kerf.weight "model.layers.1.mlp.gate_proj.weight" {aliases = ["layers.1.mlp.gate_proj.weight"]} : tensor<10x12xf32>
    %60 = kerf.linear %58, %59 : (tensor<?x12xf32>, tensor<10x12xf32>) -> tensor<?x10xf32>
    %61 = kerf.weight "model.layers.1.mlp.up_proj.weight" {aliases = ["layers.1.mlp.up_proj.weight"]} : tensor<10x12xf32>
    %62 = kerf.linear %58, %61 : (tensor<?x12xf32>, tensor<10x12xf32>) -> tensor<?x10xf32>
    %63 = kerf.activation silu %60 : tensor<?x10xf32>
    %64 = kerf.mul %63, %62 : tensor<?x10xf32>
    %65 = kerf.weight "model.layers.1.mlp.down_proj.weight" {aliases = ["layers.1.mlp.down_proj.weight"]} : tensor<12x10xf32>
    %66 = kerf.linear %64, %65 : (tensor<?x10xf32>, tensor<12x10xf32>) -> tensor<?x12xf32>
    %67 = kerf.add %56, %66 : tensor<?x12xf32>
    %68 = kerf.weight "model.norm.weight" {aliases = ["norm.weight"]} : tensor<12xf32>
    %69 = kerf.rms_norm %67, %68 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %70 = kerf.linear %69, %0 : (tensor<?x12xf32>, tensor<23x12xf32>) -> tensor<?x23xf32>
    return %70 : tensor<?x23xf32>
  }
  func.func @main_rank0(%arg0: tensor<?xi32>, %arg1: tensor<?xi32>) -> tensor<?x23xf32> attributes {kerf.context_length = 512 : i64, kerf.eos_tokens = array<i32: 2>, kerf.mesh = {tp = 2 : i64}, kerf.original = @main, kerf.rank = 0 : i64} {
    %0 = kerf.weight "model.embed_tokens.weight" slice [0:12][0:12] of [23, 12] {aliases = ["embed_tokens.weight", "lm_head.weight"]} : tensor<12x12xf32>
    %1 = kerf.embedding %0[%arg0] : (tensor<12x12xf32>, tensor<?xi32>) -> tensor<?x12xf32>
    %2 = kerf.all_reduce %1 : tensor<?x12xf32>
    %3 = kerf.weight "model.layers.0.input_layernorm.weight" {aliases = ["layers.0.input_layernorm.weight"]} : tensor<12xf32>
    %4 = kerf.rms_norm %2, %3 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %5 = kerf.weight "model.layers.0.self_attn.q_proj.weight" slice [0:8][0:12] of [12, 12] {aliases = ["layers.0.self_attn.q_proj.weight"]} : tensor<8x12xf32>
    %6 = kerf.weight "model.layers.0.self_attn.q_proj.bias" slice [0:8] of [12] {aliases = ["layers.0.self_attn.q_proj.bias"]} : tensor<8xf32>
    %7 = kerf.linear %4, %5, %6 : (tensor<?x12xf32>, tensor<8x12xf32>, tensor<8xf32>) -> tensor<?x8xf32>
    %8 = kerf.weight "model.layers.0.self_attn.k_proj.weight" {aliases = ["layers.0.self_attn.k_proj.weight"]} : tensor<4x12xf32>
    %9 = kerf.weight "model.layers.0.self_attn.k_proj.bias" {aliases = ["layers.0.self_attn.k_proj.bias"]} : tensor<4xf32>
    %10 = kerf.linear %4, %8, %9 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %11 = kerf.weight "model.layers.0.self_attn.v_proj.weight" {aliases = ["layers.0.self_attn.v_proj.weight"]} : tensor<4x12xf32>
    %12 = kerf.weight "model.layers.0.self_attn.v_proj.bias" {aliases = ["layers.0.self_attn.v_proj.bias"]} : tensor<4xf32>
    %13 = kerf.linear %4, %11, %12 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %14 = kerf.reshape %7 : tensor<?x8xf32> -> tensor<?x2x4xf32>
    %15 = kerf.rotary %14 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x2x4xf32>, tensor<?xi32>
    %16 = kerf.reshape %10 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %17 = kerf.rotary %16 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %18 = kerf.reshape %13 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %19 = kerf.attention %15, %17, %18 causal %arg1 {group_size = 3 : i64, scale = 5.000000e-01 : f32} : tensor<?x2x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
    %20 = kerf.reshape %19 : tensor<?x2x4xf32> -> tensor<?x8xf32>
    %21 = kerf.weight "model.layers.0.self_attn.o_proj.weight" slice [0:12][0:8] of [12, 12] {aliases = ["layers.0.self_attn.o_proj.weight"]} : tensor<12x8xf32>
    %22 = kerf.weight "model.layers.0.self_attn.o_proj.bias" {aliases = ["layers.0.self_attn.o_proj.bias"]} : tensor<12xf32>
    %23 = kerf.linear %20, %21, %22 : (tensor<?x8xf32>, tensor<12x8xf32>, tensor<12xf32>) -> tensor<?x12xf32>
    %24 = kerf.all_reduce %23 : tensor<?x12xf32>
    %25 = kerf.add %2, %24 : tensor<?x12xf32>
    %26 = kerf.weight "model.layers.0.post_attention_layernorm.weight" {aliases = ["layers.0.post_attention_layernorm.weight"]} : tensor<12xf32>
    %27 = kerf.rms_norm %25, %26 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %28 = kerf.weight "model.layers.0.mlp.gate_proj.weight" slice [0:5][0:12] of [10, 12] {aliases = ["layers.0.mlp.gate_proj.weight"]} : tensor<5x12xf32>
    %29 = kerf.linear %27, %28 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %30 = kerf.weight "model.layers.0.mlp.up_proj.weight" slice [0:5][0:12] of [10, 12] {aliases = ["layers.0.mlp.up_proj.weight"]} : tensor<5x12xf32>
    %31 = kerf.linear %27, %30 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %32 = kerf.activation silu %29 : tensor<?x5xf32>
    %33 = kerf.mul %32, %31 : tensor<?x5xf32>
    %34 = kerf.weight "model.layers.0.mlp.down_proj.weight" slice [0:12][0:5] of [12, 10] {aliases = ["layers.0.mlp.down_proj.weight"]} : tensor<12x5xf32>
    %35 = kerf.linear %33, %34 : (tensor<?x5xf32>, tensor<12x5xf32>) -> tensor<?x12xf32>
    %36 = kerf.all_reduce %35 : tensor<?x12xf32>
    %37 = kerf.add %25, %36 : tensor<?x12xf32>
    %38 = kerf.weight "model.layers.1.input_layernorm.weight" {aliases = ["layers.1.input_layernorm.weight"]} : tensor<12xf32>
    %39 = kerf.rms_norm %37, %38 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %40 = kerf.weight "model.layers.1.self_attn.q_proj.weight" slice [0:4][0:12] of [12, 12] {aliases = ["layers.1.self_attn.q_proj.weight"]} : tensor<4x12xf32>
    %41 = kerf.weight "model.layers.1.self_attn.q_proj.bias" slice [0:4] of [12] {aliases = ["layers.1.self_attn.q_proj.bias"]} : tensor<4xf32>
    %42 = kerf.linear %39, %40, %41 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %43 = kerf.weight "model.layers.1.self_attn.k_proj.weight" {aliases = ["layers.1.self_attn.k_proj.weight"]} : tensor<4x12xf32>
    %44 = kerf.weight "model.layers.1.self_attn.k_proj.bias" {aliases = ["layers.1.self_attn.k_proj.bias"]} : tensor<4xf32>
    %45 = kerf.linear %39, %43, %44 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %46 = kerf.weight "model.layers.1.self_attn.v_proj.weight" {aliases = ["layers.1.self_attn.v_proj.weight"]} : tensor<4x12xf32>
    %47 = kerf.weight "model.layers.1.self_attn.v_proj.bias" {aliases = ["layers.1.self_attn.v_proj.bias"]} : tensor<4xf32>
    %48 = kerf.linear %39, %46, %47 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %49 = kerf.reshape %42 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %50 = kerf.rotary %49 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %51 = kerf.reshape %45 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %52 = kerf.rotary %51 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %53 = kerf.reshape %48 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %54 = kerf.attention %50, %52, %53 causal %arg1 {group_size = 3 : i64, scale = 5.000000e-01 : f32} : tensor<?x1x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
    %55 = kerf.reshape %54 : tensor<?x1x4xf32> -> tensor<?x4xf32>
    %56 = kerf.weight "model.layers.1.self_attn.o_proj.weight" slice [0:12][0:4] of [12, 12] {aliases = ["layers.1.self_attn.o_proj.weight"]} : tensor<12x4xf32>
    %57 = kerf.weight "model.layers.1.self_attn.o_proj.bias" {aliases = ["layers.1.self_attn.o_proj.bias"]} : tensor<12xf32>
    %58 = kerf.linear %55, %56, %57 : (tensor<?x4xf32>, tensor<12x4xf32>, tensor<12xf32>) -> tensor<?x12xf32>
    %59 = kerf.all_reduce %58 : tensor<?x12xf32>
    %60 = kerf.add %37, %59 : tensor<?x12xf32>
    %61 = kerf.weight "model.layers.1.post_attention_layernorm.weight" {aliases = ["layers.1.post_attention_layernorm.weight"]} : tensor<12xf32>
    %62 = kerf.rms_norm %60, %61 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %63 = kerf.weight "model.layers.1.mlp.gate_proj.weight" slice [0:5][0:12] of [10, 12] {aliases = ["layers.1.mlp.gate_proj.weight"]} : tensor<5x12xf32>
    %64 = kerf.linear %62, %63 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %65 = kerf.weight "model.layers.1.mlp.up_proj.weight" slice [0:5][0:12] of [10, 12] {aliases = ["layers.1.mlp.up_proj.weight"]} : tensor<5x12xf32>
    %66 = kerf.linear %62, %65 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %67 = kerf.activation silu %64 : tensor<?x5xf32>
    %68 = kerf.mul %67, %66 : tensor<?x5xf32>
    %69 = kerf.weight "model.layers.1.mlp.down_proj.weight" slice [0:12][0:5] of [12, 10] {aliases = ["layers.1.mlp.down_proj.weight"]} : tensor<12x5xf32>
    %70 = kerf.linear %68, %69 : (tensor<?x5xf32>, tensor<12x5xf32>) -> tensor<?x12xf32>
    %71 = kerf.all_reduce %70 : tensor<?x12xf32>
    %72 = kerf.add %60, %71 : tensor<?x12xf32>
    %73 = kerf.weight "model.norm.weight" {aliases = ["norm.weight"]} : tensor<12xf32>
    %74 = kerf.rms_norm %72, %73 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %75 = kerf.linear %74, %0 : (tensor<?x12xf32>, tensor<12x12xf32>) -> tensor<?x12xf32>
    %76 = kerf.all_gather %75 dim 1 counts [12, 11] : tensor<?x12xf32> -> tensor<?x23xf32>
    return %76 : tensor<?x23xf32>
  }
  func.func @main_rank1(%arg0: tensor<?xi32>, %arg1: tensor<?xi32>) -> tensor<?x23xf32> attributes {kerf.context_length = 512 : i64, kerf.eos_tokens = array<i32: 2>, kerf.mesh = {tp = 2 : i64}, kerf.original = @main, kerf.rank = 1 : i64} {
    %0 = kerf.weight "model.embed_tokens.weight" slice [12:23][0:12] of [23, 12] {aliases = ["embed_tokens.weight", "lm_head.weight"]} : tensor<11x12xf32>
    %1 = kerf.embedding %0[%arg0] {first_row = 12 : i64} : (tensor<11x12xf32>, tensor<?xi32>) -> tensor<?x12xf32>
    %2 = kerf.all_reduce %1 : tensor<?x12xf32>
    %3 = kerf.weight "model.layers.0.input_layernorm.weight" {aliases = ["layers.0.input_layernorm.weight"]} : tensor<12xf32>
    %4 = kerf.rms_norm %2, %3 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %5 = kerf.weight "model.layers.0.self_attn.q_proj.weight" slice [8:12][0:12] of [12, 12] {aliases = ["layers.0.self_attn.q_proj.weight"]} : tensor<4x12xf32>
    %6 = kerf.weight "model.layers.0.self_attn.q_proj.bias" slice [8:12] of [12] {aliases = ["layers.0.self_attn.q_proj.bias"]} : tensor<4xf32>
    %7 = kerf.linear %4, %5, %6 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %8 = kerf.weight "model.layers.0.self_attn.k_proj.weight" {aliases = ["layers.0.self_attn.k_proj.weight"]} : tensor<4x12xf32>
    %9 = kerf.weight "model.layers.0.self_attn.k_proj.bias" {aliases = ["layers.0.self_attn.k_proj.bias"]} : tensor<4xf32>
    %10 = kerf.linear %4, %8, %9 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %11 = kerf.weight "model.layers.0.self_attn.v_proj.weight" {aliases = ["layers.0.self_attn.v_proj.weight"]} : tensor<4x12xf32>
    %12 = kerf.weight "model.layers.0.self_attn.v_proj.bias" {aliases = ["layers.0.self_attn.v_proj.bias"]} : tensor<4xf32>
    %13 = kerf.linear %4, %11, %12 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %14 = kerf.reshape %7 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %15 = kerf.rotary %14 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %16 = kerf.reshape %10 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %17 = kerf.rotary %16 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %18 = kerf.reshape %13 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %19 = kerf.attention %15, %17, %18 causal %arg1 {group_size = 3 : i64, head_offset = 2 : i64, scale = 5.000000e-01 : f32} : tensor<?x1x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
    %20 = kerf.reshape %19 : tensor<?x1x4xf32> -> tensor<?x4xf32>
    %21 = kerf.weight "model.layers.0.self_attn.o_proj.weight" slice [0:12][8:12] of [12, 12] {aliases = ["layers.0.self_attn.o_proj.weight"]} : tensor<12x4xf32>
    %22 = kerf.linear %20, %21 : (tensor<?x4xf32>, tensor<12x4xf32>) -> tensor<?x12xf32>
    %23 = kerf.all_reduce %22 : tensor<?x12xf32>
    %24 = kerf.add %2, %23 : tensor<?x12xf32>
    %25 = kerf.weight "model.layers.0.post_attention_layernorm.weight" {aliases = ["layers.0.post_attention_layernorm.weight"]} : tensor<12xf32>
    %26 = kerf.rms_norm %24, %25 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %27 = kerf.weight "model.layers.0.mlp.gate_proj.weight" slice [5:10][0:12] of [10, 12] {aliases = ["layers.0.mlp.gate_proj.weight"]} : tensor<5x12xf32>
    %28 = kerf.linear %26, %27 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %29 = kerf.weight "model.layers.0.mlp.up_proj.weight" slice [5:10][0:12] of [10, 12] {aliases = ["layers.0.mlp.up_proj.weight"]} : tensor<5x12xf32>
    %30 = kerf.linear %26, %29 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %31 = kerf.activation silu %28 : tensor<?x5xf32>
    %32 = kerf.mul %31, %30 : tensor<?x5xf32>
    %33 = kerf.weight "model.layers.0.mlp.down_proj.weight" slice [0:12][5:10] of [12, 10] {aliases = ["layers.0.mlp.down_proj.weight"]} : tensor<12x5xf32>
    %34 = kerf.linear %32, %33 : (tensor<?x5xf32>, tensor<12x5xf32>) -> tensor<?x12xf32>
    %35 = kerf.all_reduce %34 : tensor<?x12xf32>
    %36 = kerf.add %24, %35 : tensor<?x12xf32>
    %37 = kerf.weight "model.layers.1.input_layernorm.weight" {aliases = ["layers.1.input_layernorm.weight"]} : tensor<12xf32>
    %38 = kerf.rms_norm %36, %37 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %39 = kerf.weight "model.layers.1.self_attn.q_proj.weight" slice [4:12][0:12] of [12, 12] {aliases = ["layers.1.self_attn.q_proj.weight"]} : tensor<8x12xf32>
    %40 = kerf.weight "model.layers.1.self_attn.q_proj.bias" slice [4:12] of [12] {aliases = ["layers.1.self_attn.q_proj.bias"]} : tensor<8xf32>
    %41 = kerf.linear %38, %39, %40 : (tensor<?x12xf32>, tensor<8x12xf32>, tensor<8xf32>) -> tensor<?x8xf32>
    %42 = kerf.weight "model.layers.1.self_attn.k_proj.weight" {aliases = ["layers.1.self_attn.k_proj.weight"]} : tensor<4x12xf32>
    %43 = kerf.weight "model.layers.1.self_attn.k_proj.bias" {aliases = ["layers.1.self_attn.k_proj.bias"]} : tensor<4xf32>
    %44 = kerf.linear %38, %42, %43 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %45 = kerf.weight "model.layers.1.self_attn.v_proj.weight" {aliases = ["layers.1.self_attn.v_proj.weight"]} : tensor<4x12xf32>
    %46 = kerf.weight "model.layers.1.self_attn.v_proj.bias" {aliases = ["layers.1.self_attn.v_proj.bias"]} : tensor<4xf32>
    %47 = kerf.linear %38, %45, %46 : (tensor<?x12xf32>, tensor<4x12xf32>, tensor<4xf32>) -> tensor<?x4xf32>
    %48 = kerf.reshape %41 : tensor<?x8xf32> -> tensor<?x2x4xf32>
    %49 = kerf.rotary %48 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x2x4xf32>, tensor<?xi32>
    %50 = kerf.reshape %44 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %51 = kerf.rotary %50 at %arg1 frequencies [1.000000e+00, 0.158113882] : tensor<?x1x4xf32>, tensor<?xi32>
    %52 = kerf.reshape %47 : tensor<?x4xf32> -> tensor<?x1x4xf32>
    %53 = kerf.attention %49, %51, %52 causal %arg1 {group_size = 3 : i64, head_offset = 1 : i64, scale = 5.000000e-01 : f32} : tensor<?x2x4xf32>, tensor<?x1x4xf32>, tensor<?xi32>
    %54 = kerf.reshape %53 : tensor<?x2x4xf32> -> tensor<?x8xf32>
    %55 = kerf.weight "model.layers.1.self_attn.o_proj.weight" slice [0:12][4:12] of [12, 12] {aliases = ["layers.1.self_attn.o_proj.weight"]} : tensor<12x8xf32>
    %56 = kerf.linear %54, %55 : (tensor<?x8xf32>, tensor<12x8xf32>) -> tensor<?x12xf32>
    %57 = kerf.all_reduce %56 : tensor<?x12xf32>
    %58 = kerf.add %36, %57 : tensor<?x12xf32>
    %59 = kerf.weight "model.layers.1.post_attention_layernorm.weight" {aliases = ["layers.1.post_attention_layernorm.weight"]} : tensor<12xf32>
    %60 = kerf.rms_norm %58, %59 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %61 = kerf.weight "model.layers.1.mlp.gate_proj.weight" slice [5:10][0:12] of [10, 12] {aliases = ["layers.1.mlp.gate_proj.weight"]} : tensor<5x12xf32>
    %62 = kerf.linear %60, %61 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %63 = kerf.weight "model.layers.1.mlp.up_proj.weight" slice [5:10][0:12] of [10, 12] {aliases = ["layers.1.mlp.up_proj.weight"]} : tensor<5x12xf32>
    %64 = kerf.linear %60, %63 : (tensor<?x12xf32>, tensor<5x12xf32>) -> tensor<?x5xf32>
    %65 = kerf.activation silu %62 : tensor<?x5xf32>
    %66 = kerf.mul %65, %64 : tensor<?x5xf32>
    %67 = kerf.weight "model.layers.1.mlp.down_proj.weight" slice [0:12][5:10] of [12, 10] {aliases = ["layers.1.mlp.down_proj.weight"]} : tensor<12x5xf32>
    %68 = kerf.linear %66, %67 : (tensor<?x5xf32>, tensor<12x5xf32>) -> tensor<?x12xf32>
    %69 = kerf.all_reduce %68 : tensor<?x12xf32>
    %70 = kerf.add %58, %69 : tensor<?x12xf32>
    %71 = kerf.weight "model.norm.weight" {aliases = ["norm.weight"]} : tensor<12xf32>
    %72 = kerf.rms_norm %70, %71 epsilon 9.99999997E-7 : tensor<?x12xf32>, tensor<12xf32>
    %73 = kerf.linear %72, %0 : (tensor<?x12xf32>, tensor<11x12xf32>) -> tensor<?x11xf32>
    %74 = kerf.all_gather %73 dim 1 counts [12, 11] : tensor<?x11xf32> -> tensor<?x23xf32>
    return %74 : tensor<?x23xf32>
  }
}

