// Keeps the chat, the draft and the settings in the tab's sessionStorage, since Gradio reloads the page when its
// connection has dropped. It listens to the document too, because Gradio sends no events while it is disconnected.
const KEY = "swiftlite";
const app = window.gradio_config.app_id;
const stored = JSON.parse(sessionStorage.getItem(KEY)) ?? { app, record: null, settings: {}, draft: joined([]) };

if (stored.app !== app && stored.draft.files.length) {  // uploads last as long as the command
    const names = stored.draft.files.splice(0).map(file => file.orig_name);
    stored.record = { ...stored.record, lost_images: [...(stored.record?.lost_images ?? []), ...names] };
}

let record = stored.record;
let files = [];
let outbox = [stored.draft];  // messages that are neither in the box nor yet in the chat, where they come `after` turns
const entered = [];  // those that Gradio has not yet submitted
const taken = [];  // and those that it has not yet sent
const latestByText = new Map();  // of those that were sent

function joined(messages) {
    const text = messages.map(message => message.text).filter(Boolean).join("\n");
    return { text, files: messages.flatMap(message => message.files) };
}

function box() {
    return document.querySelector("#message textarea");
}

// At once, since what Gradio does later would also delete the next keys.
function emptyBox() {
    const message = { text: box().value, files: [], after: record?.turns?.length ?? 0 };
    outbox.push(message);
    box().value = "";
    box().dispatchEvent(new Event("input", { bubbles: true }));
    return message;
}

function save() {
    const draft = joined([...outbox, { text: box().value, files }]);
    const whole = { app, record, settings: stored.settings, draft };
    const withoutChat = { ...whole, record: { is_lost: true } };
    for (const state of [whole, withoutChat, { ...withoutChat, settings: {}, draft: joined([]) }]) {
        try {
            return sessionStorage.setItem(KEY, JSON.stringify(state));
        } catch {}  // over the browser's quota
    }
}

window.swiftTab = {
    settings: stored.settings,  // only those that were changed, so that the others follow the command's flags
    record: () => record,
    sent: () => joined([taken.shift()]),
    setFiles(message) {
        files = message?.files ?? [];
    },
    setRecord(latest) {
        record = latest ?? record;
        const turns = record?.turns ?? [];
        for (const message of outbox) message.after = Math.min(message.after, turns.length);  // it has been cleared
        const isInChat = ({ text, after }) => turns.slice(after).some(turn => turn.text === text);
        outbox = outbox.filter(message => !isInChat(message));
    },
    take(submitted) {
        const message = Object.assign(entered.shift() ?? emptyBox(), { files: [...(submitted?.files ?? [])] });
        taken.push(message);
        latestByText.set(message.text, message);
        return message.files.length ? { text: box().value, files: [] } : { __type__: "update" };
    },
    putBack(typed) {
        return joined([...outbox.splice(0), ...(typed ? [typed] : [])]);
    },
    giveBack({ text }, typed) {
        const message = latestByText.get(text);
        if (!message) return { __type__: "update" };
        outbox = outbox.filter(other => other !== message);
        return joined([message, { text: box().value, files: typed?.files ?? [] }]);
    },
    forgetAll() {
        outbox = [];
    },
};

addEventListener("keypress", event => {
    if (event.target === box() && event.key === "Enter" && !event.shiftKey) entered.push(emptyBox());
}, true);
addEventListener("input", ({ target }) => {
    const name = target.closest(".setting")?.id;
    if (name) stored.settings[name] = name === "system" ? target.value : target.valueAsNumber;
}, true);
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);  // a phone may drop a hidden tab with no further event

// After a restart the page may have another model and other controls, and an idle tab would not notice.
setInterval(async () => {
    if (document.hidden) return;
    const signal = AbortSignal.timeout(3000);
    const now = await fetch("gradio_api/app_id", { signal }).then(reply => reply.json()).catch(() => null);
    if (now?.app_id && now.app_id !== app) location.reload();
}, 3000);
