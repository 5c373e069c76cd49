// The Copy button of a block of code.
document.addEventListener("click", async ({ target }) => {
    const button = target.closest("#chat .copy");
    if (!button) return;
    const code = button.closest(".listing").querySelector("code");
    if (navigator.clipboard) {
        await navigator.clipboard.writeText(code.textContent);
    } else {  // plain HTTP to another machine
        getSelection().selectAllChildren(code);
        if (!document.execCommand("copy")) return;
    }
    button.classList.add("done");
    button.addEventListener("blur", () => button.classList.remove("done"), { once: true });
    button.focus();
});
