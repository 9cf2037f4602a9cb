"""WebAssembly exports under Node.js, TypeScript, bundlers and Chromium.

STROP_NODE_DIR is a folder where npm has installed esbuild, webpack, webpack-cli and typescript, and whose `bin` has
Node 24.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import wasmtime
from commands import DIGITS, INT8
from guarded import noise
from playwright.sync_api import expect, sync_playwright

import strop
from strop.operators import primitives as p
from strop.operators.numbers.quantized import centered

EXAMPLES = DIGITS.parent


def shell(folder, *words):
    tools = Path(os.environ["STROP_NODE_DIR"])
    path = os.pathsep.join([str(tools / "bin"), str(tools / "node_modules/.bin"), os.environ["PATH"]])
    done = subprocess.run(
        list(map(str, words)), cwd=folder, capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert (done.returncode, "warning" in (done.stdout + done.stderr).lower()) == (0, False), done.stdout + done.stderr
    return done.stdout


def node(folder, script):
    (folder / "main.mjs").write_text(script)
    return json.loads(shell(folder, "node", "main.mjs"))


@pytest.mark.parametrize("target", ["wasm", "wasmsimd", "wasmrelaxed"])
def test_the_node_example(tmp_path, target):
    strop.compile(INT8, tmp_path / "digits.wasm", target=target)
    shutil.copy(EXAMPLES / "node/classify.mjs", tmp_path)
    assert shell(tmp_path, "node", "classify.mjs", DIGITS / "seven.pgm").startswith("7 ")


def test_every_kind_of_source_and_a_canvas_s_bytes(tmp_path):
    strop.compile(strop.trace(lambda x: x + 1, np.zeros(2, np.uint8)), tmp_path / "m.wasm", target="wasmsimd")
    script = """
        import { readFileSync } from "node:fs";
        import { load } from "./m.mjs";
        const url = new URL("m.wasm", import.meta.url), bytes = readFileSync(url);
        const data = `data:application/wasm;base64,${bytes.toString("base64")}`;
        const sources = [undefined, url, url.href, "m.wasm", bytes, data, fetch(data), new WebAssembly.Module(bytes)];
        const models = await Promise.all(sources.map((source) => load(source)));
        console.log(JSON.stringify(models.map((model) => [...model.run(Uint8ClampedArray.of(3, 200))[0]])));
    """
    assert node(tmp_path, script) == [[4, 201]] * 8


def test_open_sizes(tmp_path):
    graph = strop.trace(lambda x: p.concat([x, x * 2], 0), strop.TensorType("int32", ("rows", 2)))
    strop.compile(graph, tmp_path / "m.wasm", target="wasmsimd")
    script = """
        import { load } from "./m.mjs";
        const model = await load();
        const failure = (action) => { try { action(); } catch (error) { return error.name; } };
        const results = [failure(() => model.run(new Int32Array(2))), failure(() => model.resize({ rows: 0 }))];
        for (const rows of [1, 90000, 2]) {
          model.resize({ rows });
          results.push(model.outputs[0].shape, model.run(Int32Array.from({ length: 2 * rows }, (_, i) => i))[0].at(-1));
        }
        console.log(JSON.stringify(results));
    """
    assert node(tmp_path, script) == ["TypeError", "RangeError", [2, 2], 2, [180000, 2], 359998, [4, 2], 6]


@pytest.mark.parametrize("engine", ["node", "wasmtime", "deterministic"])
def test_relaxed_byte_products_are_exact_on_each_kind_of_engine(tmp_path, engine):
    """With AVX-VNNI, V8 takes the bytes as unsigned; wasmtime saturates, or takes them as signed as Arm does."""
    rng = np.random.default_rng(0)
    x, weights = noise(rng, (9, 70), "uint8"), noise(rng, (70, 19), "int8")
    x[0], x[1], weights[:, 0], weights[:, 1] = 255, 128, -128, 127
    graph = strop.trace(lambda x: p.contract(centered(x, 3), centered(p.constant(weights), 0)), x)
    export = strop.compile(graph, tmp_path / "m.wasm", target="wasmrelaxed")
    if engine == "node":
        script = f"""
            const model = await (await import("./m.mjs")).load();
            console.log(JSON.stringify([...model.run(Uint8Array.from({x.ravel().tolist()}))[0]]));
        """
        got = node(tmp_path, script)
    else:
        config = wasmtime.Config()
        config.wasm_relaxed_simd_deterministic = engine == "deterministic"
        store = wasmtime.Store(wasmtime.Engine(config))
        exports = wasmtime.Instance(store, wasmtime.Module.from_file(store.engine, export.code), []).exports(store)
        memory = exports["memory"]
        start = memory.grow(store, 1) << 16
        memory.write(store, x.tobytes(), start)
        assert exports["m_run"](store, start + 8192, start, start + 4096) == 0
        got = np.frombuffer(memory.read(store, start + 4096, start + 4096 + 4 * 9 * 19), np.int32).tolist()
    assert got == ((x.astype(int) - 3) @ weights).ravel().tolist()


def test_typescript_knows_the_arrays(tmp_path):
    strop.compile(INT8, tmp_path / "m.wasm", target="wasmsimd")
    (tmp_path / "main.mts").write_text("""
        import { load } from "./m.mjs";
        const model = await load("m.wasm");
        const [scores]: [Int8Array] = model.run(new Int8Array(model.inputs[0].length));
        export const first: number = scores[0] * model.outputs[0].scale;
        // @ts-expect-error
        model.run(new Float32Array(256));
    """)
    shell(tmp_path, "tsc", "--strict", "--noEmit", "--module", "nodenext", "--target", "es2022", "main.mts")


@pytest.mark.parametrize(
    "bundler",
    [
        "esbuild page.mjs --bundle --outfile=bundle.js",
        "webpack ./page.mjs --mode=production -o . --output-filename=bundle.js",
    ],
)
def test_a_bundled_page_classifies_the_digit(tmp_path, bundler):
    shutil.copytree(EXAMPLES / "web", tmp_path, dirs_exist_ok=True)
    shutil.copy(DIGITS / "seven.png", tmp_path)
    strop.compile(INT8, tmp_path / "digits.wasm", target="wasmrelaxed")
    shell(tmp_path, *bundler.split())
    with sync_playwright() as playwright:
        # No name resolves: every request is answered from the folder.
        options = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options).new_page()
        page.route("**/*", lambda route: route.fulfill(path=tmp_path / route.request.url.rpartition("/")[2]))
        page.goto("http://example.test/index.html")
        expect(page.locator("output")).to_have_text("It is a 7", timeout=20_000)
