// A tool loop and then a typed result, whole and streamed. The provider reads OPENAI_BASE_URL.
import { openai } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const outcomes = [];
for (const run of [generateText, streamText]) {
  const asked = [];
  const weather = tool({
    description: "The weather in a city.",
    inputSchema: z.object({ city: z.enum(["Paris", "Lima"]) }),
    execute: async ({ city }) => {
      asked.push(city);
      return "It is sunny.";
    },
  });
  const result = await run({
    model: openai("tgi"),
    prompt: "What is the weather in Paris?",
    temperature: 0,
    maxOutputTokens: 60,
    tools: { weather },
    providerOptions: { openai: { parallelToolCalls: false } },
    prepareStep: ({ stepNumber }) => ({ toolChoice: stepNumber ? "none" : "required" }),
    stopWhen: stepCountIs(3),
    output: Output.object({ schema: z.object({ sky: z.enum(["sunny", "rainy"]) }) }),
  });
  outcomes.push({ output: await result.output, asked });
}
console.log(JSON.stringify(outcomes));
