/* For both of qemu's boards. The link fails unless the variables and the stack fit in `ram_size`. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 512K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
}
ENTRY(on_reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    data_in_flash = LOADADDR(.data);
    .bss : { *(.bss*) zeros_end = .; } > RAM
    .stack (NOLOAD) : ALIGN(8) { stack_start = .; . += 4K; stack_end = .; } > RAM
}
ASSERT(stack_end - ORIGIN(RAM) <= ram_size, "the firmware needs too much RAM")
