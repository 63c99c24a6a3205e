// The Vercel AI SDK's tool loop, whole and streamed. run.py starts this.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [api, url, prompt] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: process.env.MINIDSV4_API_KEY };
const models = {
  responses: createOpenAI(settings)("tiny"),
  chat: createOpenAI(settings).chat("tiny"),
  compatible: createOpenAICompatible({ name: "minidsv4", ...settings })("tiny"),
  anthropic: createAnthropic(settings)("tiny"),
};
const read_note = tool({
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => readFileSync(path, "utf8"),
});
const request = { model: models[api], prompt, tools: { read_note }, stopWhen: stepCountIs(6) };

const whole = (await generateText(request)).text;
const streamed = await streamText(request).text;
if (whole !== streamed) throw new Error(`${whole} differs from ${streamed}`);
console.log(streamed);
